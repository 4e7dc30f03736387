"""Reads unknowns from a fit, maps a function over its draws in bounded memory, and adds the result to the fit."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxgibbs.backend.compile import cast, compiled, precision_scope
from jaxgibbs.backend.machine import free_memory, size_text
from jaxgibbs.compiler.layout import Array
from jaxgibbs.engine.run import fresh_seed
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.graph.symbolic import describe
from jaxgibbs.results.fit import Fit, as_tree, draws_of, from_tree, group_names

_NUMBERS = 4_000_000  # that one call computes
_MOST_DRAWS = 500  # in one call

# Where a leaf's values are: an array with the axes (draw, cell), and the leaf's cells in it. Cell -1 stands for NaN.
Source = tuple[np.ndarray, np.ndarray]


def checked_seed(seed: Any) -> int:
    if seed is None:
        return fresh_seed()
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
        raise ModelError(f"seed must be a whole number, 0 or more, but is {seed!r}", None, "Give one, or leave it out.")
    return int(seed)


def extent(fit: Fit) -> tuple[int, int]:
    """The numbers of chains and of draws in the posterior of one data set."""
    if "posterior" not in group_names(fit):
        raise ModelError("the fit has no posterior draws", None, "Pass what sample() or load() returns.")
    sizes = fit["posterior"].sizes
    if "dataset" in sizes:
        raise ModelError("the fit is of a batch of data sets", None, "Use a model and a fit of one data set.")
    if not sizes.get("chain") or not sizes.get("draw"):
        raise ModelError("the fit has no chains or no draws", None, "Select draws with lists or slices: chain=[1].")
    return sizes["chain"], sizes["draw"]


def read_draws(fit: Fit, arrays: Sequence[Array], purpose: str) -> dict[str, np.ndarray]:
    """Each variable with the axes (draw, cell), the chains end to end."""
    stored = {draws.name: draws for draws in draws_of(fit, group="posterior")}
    if lacking := list(dict.fromkeys(array.name for array in arrays if array.name not in stored)):
        remedy = f"Sample again with {', '.join(lacking)} in monitor."
        raise ModelError(f"the fit has no draws of {', '.join(lacking)}, which {purpose} needs", None, remedy)
    for array in arrays:
        if (shape := stored[array.name].shape) != array.shape:
            problem = f"{array.name} is {describe(shape)} in the fit, but {describe(array.shape)} in the model"
            raise ModelError(problem, None, "Use the model and the data that made the fit, and whole variables.")
    return {array.name: stored[array.name].values.reshape(-1, array.size) for array in arrays}


def map_draws(
    function: Callable[[Evaluator, Any, Any], list[Any]],
    arguments: Arguments,
    work: int,
    sources: Mapping[Leaf, Source],
    count: int,
    seed: int = 0,
) -> list[np.ndarray]:
    """`function(evaluator, the draw's number, two words of the seed)` for each draw. `work` is what one computes."""

    def one(data: Any, words: Any, number: Any, values: list[Any]) -> list[Any]:
        return function(Evaluator.traced(dict(zip(sources, values, strict=True)), arguments, data), number, words)

    size = int(np.clip(_NUMBERS // max(work, 1), 1, min(count, _MOST_DRAWS)))
    words, program = np.random.SeedSequence(seed).generate_state(2), None
    results: list[np.ndarray] = []
    with precision_scope():
        data = jax.device_put(jax.tree.map(cast, arguments.shared))
        for first in range(0, count, size):
            at = np.minimum(np.arange(first, first + size, dtype=np.int32), count - 1)  # padded, to keep one shape
            values = [cast(np.where(cells < 0, np.nan, x[at[:, None], cells])) for x, cells in sources.values()]
            program = program or compiled(jax.vmap(one, (None, None, 0, 0)), data, words, at, values)
            parts = program(data, words, at, values)
            results = results or _room(count, parts)
            for result, part in zip(results, parts, strict=True):
                result[at] = part
    return results


def _room(count: int, parts: list[Any]) -> list[np.ndarray]:
    if (size := 8 * count * sum(part[0].size for part in parts)) > (free := free_memory()):
        problem = f"the result for {count} draws takes {size_text(size)}, but only {size_text(free)} of memory is free"
        raise ModelError(problem, None, "Use fewer draws, as in fit.isel(draw=slice(0, None, 10)), or fewer rows.")
    return [np.empty((count, *part.shape[1:])) for part in parts]


def with_groups(fit: Fit, addition: Fit) -> Fit:
    """A new fit with the groups of both, which shares their arrays. New draws take the numbering of the old."""
    tree, added = as_tree(fit).copy(), as_tree(addition)
    for name, group in added.children.items():
        dataset = group.to_dataset().assign_attrs(added.attrs)
        if "draw" in dataset.dims:
            dataset = dataset.assign_coords({key: tree["posterior"][key].values for key in ("chain", "draw")})
        tree[name] = dataset
    return from_tree(tree)
