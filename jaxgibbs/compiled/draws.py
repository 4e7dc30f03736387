"""Reads unknowns from a fit, maps a function over its draws in bounded memory, and adds the result to the fit."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.backend.compile import cast, compiled, precision_scope
from jaxgibbs.backend.machine import free_memory, size_text
from jaxgibbs.backend.target import suited, using
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.layout import Array
from jaxgibbs.engine.run import fresh_seed
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.graph.symbolic import describe
from jaxgibbs.results.fit import Fit, as_tree, draws_of, from_tree, group_names, model_name

ESTIMATE = "estimate"  # the attribute of a fit that stands in for an optimum, which says of what kind

_NUMBERS = 4_000_000  # that one call computes
_MOST_DRAWS = 500  # in one call

# Where a leaf's values are: an array with the axes (draw, cell), and the leaf's cells in it. Cell -1 stands for NaN.
Source = tuple[np.ndarray, np.ndarray]
PerDraw = Callable[[Evaluator, jax.Array, jax.Array], list[jax.Array]]


def checked_seed(seed: Any) -> int:
    if seed is None:
        return fresh_seed()
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
        raise ModelError(f"seed must be a whole number, 0 or more, but is {seed!r}", None, "Give one, or leave it out.")
    return int(seed)


def is_batch(fit: Fit) -> bool:
    return "posterior" in group_names(fit) and "dataset" in fit["posterior"].sizes


def without_padding(fit: Fit, arrays: Mapping[str, Array]) -> Fit:
    """One data set that was selected from a batch, less the NaN beyond its own `arrays`. Other fits are unchanged."""
    if "posterior" not in group_names(fit) or "dataset" not in fit["posterior"].coords or is_batch(fit):
        return fit
    tree = as_tree(fit).copy()
    for name, group in list(tree.children.items()):
        cuts: dict[str, slice] = {}
        for x in group.data_vars.values():
            shape = arrays[model_name(x)].shape if model_name(x) in arrays else ()
            own = {axis: slice(n) for k, n in enumerate(shape) if (axis := f"{model_name(x)}_dim_{k}") in x.dims}
            cuts |= own if x.isel(own).count() == x.count() else {}
        tree[name] = group.to_dataset().isel(cuts)
    return from_tree(tree)


def require_posterior(fit: Fit, purpose: str) -> None:
    """Refuses draws at an optimum or around it, for a purpose that holds only for those of the posterior."""
    if "posterior" in group_names(fit) and ESTIMATE in fit["posterior"].attrs:
        problem = f"{purpose} needs draws from the posterior, and these stand in for an optimum"
        raise ModelError(problem, None, "Use sample(), or compare maxima of the likelihood by their aic.")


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
        if ESTIMATE in fit["posterior"].attrs:
            remedy = 'Discrete unknowns are drawn only for a single optimum that was not pickled. Try cases="new".'
        raise ModelError(f"the fit has no draws of {', '.join(lacking)}, which {purpose} needs", None, remedy)
    for array in arrays:
        if (shape := stored[array.name].shape) != array.shape:
            problem = f"{array.name} is {describe(shape)} in the fit, but {describe(array.shape)} in the model"
            raise ModelError(problem, None, "Use the model and the data that made the fit, and whole variables.")
    return {array.name: stored[array.name].values.reshape(-1, array.size) for array in arrays}


class DrawMap:
    """Applies a function to every draw of a fit, a few draws at a time.

    It calls `function(evaluator, the draw's number, two words of the seed)`, compiled once for any draws and data sets.
    `work` is what one draw computes. The last `averaged` results are wanted only as their means over the draws.
    """

    def __init__(self, function: PerDraw, arguments: Arguments, work: int, averaged: int = 0) -> None:
        self._function, self._arguments, self._averaged = function, arguments, averaged
        self._size = int(np.clip(_NUMBERS // max(work, 1), 1, _MOST_DRAWS))  # draws in one call
        self._target = suited([arguments.load(self._size)])
        self._program: Callable[..., Any] | None = None
        with using(self._target), precision_scope():
            self._shared = jax.device_put(jax.tree.map(cast, arguments.shared))

    def blocks(
        self, sources: Mapping[Leaf, Source], count: int, seed: int = 0, dataset: int = 0
    ) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """Some draws at a time, and their results. An averaged one is their part of its mean."""
        size, words = self._size, np.random.SeedSequence(seed).generate_state(2)
        with using(self._target), precision_scope():
            data = self._shared | {
                name: jax.device_put(cast(x[dataset])) for name, x in self._arguments.batched.items()
            }
        for first in range(0, count, size):
            numbers = np.arange(first, first + size, dtype=np.int32)
            at, real = np.minimum(numbers, count - 1), min(size, count - first)  # padded, to keep one shape
            with using(self._target), precision_scope():
                values = [cast(np.where(cells < 0, np.nan, x[at[:, None], cells])) for x, cells in sources.values()]
                inputs = data, words, at, values, numbers < count
                if self._program is None:
                    block = _over_a_block(self._function, self._arguments, tuple(sources), self._averaged)
                    self._program = compiled(block, *inputs)
                kept, totals = self._program(*inputs)
            parts = [np.asarray(x)[:real] for x in kept] + [np.asarray(x, float) / count for x in totals]
            yield slice(first, first + real), parts

    def __call__(self, sources: Mapping[Leaf, Source], count: int, seed: int = 0, dataset: int = 0) -> list[np.ndarray]:
        results: list[np.ndarray] = []
        for at, parts in self.blocks(sources, count, seed, dataset):
            kept = len(parts) - self._averaged
            results = results or [*_room(count, parts[:kept]), *map(np.zeros_like, parts[kept:])]
            for result, part in zip(results[:kept], parts, strict=False):
                result[at] = part
            for result, part in zip(results[kept:], parts[kept:], strict=True):
                result += part
        return results


def map_draws(
    function: PerDraw, arguments: Arguments, work: int, sources: Mapping[Leaf, Source], count: int, seed: int = 0
) -> list[np.ndarray]:
    """A `DrawMap` that is used once."""
    return DrawMap(function, arguments, work)(sources, count, seed)


def _over_a_block(function: PerDraw, arguments: Arguments, leaves: Sequence[Leaf], averaged: int) -> Callable[..., Any]:
    def block(data: Any, words: jax.Array, numbers: jax.Array, values: list[jax.Array], real: jax.Array) -> Any:
        def one(number: jax.Array, own: list[jax.Array]) -> list[jax.Array]:
            return function(Evaluator.traced(dict(zip(leaves, own, strict=True)), arguments, data), number, words)

        parts = jax.vmap(one)(numbers, values)
        kept = len(parts) - averaged
        return parts[:kept], [jnp.where(real[:, None], x, 0).sum(axis=0) for x in parts[kept:]]

    return block


def sources_of(latents: Iterable[Latent], draws: Mapping[str, np.ndarray]) -> dict[Leaf, Source]:
    """From whole variables with the axes (draw, cell)."""
    return {latent.leaf: (draws[latent.name], latent.cells) for latent in latents}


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
            leading = [key for key in ("chain", "draw", "dataset") if key in dataset.dims]
            dataset = dataset.assign_coords({key: tree["posterior"][key].values for key in leading})
        tree[name] = dataset
    return from_tree(tree)
