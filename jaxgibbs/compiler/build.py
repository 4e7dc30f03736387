"""From a parsed program and its data to the joint density of its model block."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sys
from collections.abc import Collection, Iterator, Mapping

import jax
import numpy as np

from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.compiler.padding import Padded, fill_padding
from jaxgibbs.compiler.relations import Library, Relations
from jaxgibbs.compiler.scope import BadDatasets, UnlikeDatasets, refuse, require_alike
from jaxgibbs.errors import DataError, ModelError
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.nodes import Node
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Program
from jaxgibbs.numerics.random_stream import RandomStream

_DEPTH = 200_000
_UNSEEDED = np.array([0x6A09E667, 0xBB67AE85], np.uint32)  # so that a model and a run's seed always give the same fit


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Selections recurse along chains of relations, which generated models make long."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, _DEPTH))
    try:
        yield
    except RecursionError:
        remedy = "Write the chain as a loop over one array, such as x[t] <- f(x[t - 1])."
        raise ModelError("a chain of relations is too long to compile", None, remedy) from None
    except MemoryError:
        remedy = "Check the loop bounds, and move what is the same in every row out of its loop."
        raise ModelError("the model needs more memory than there is", None, remedy) from None
    finally:
        sys.setrecursionlimit(before)


def compile_relations(
    program: Program, data: Mapping[str, np.ndarray], batched: Collection[str], library: Library
) -> Relations:
    data, batched = _with_data_block(program, data, batched, library, None, None)
    return Relations(program.model, program.declarations, data, batched, library)


def compile_joint(
    program: Program,
    data: Mapping[str, np.ndarray],
    batched: Collection[str],
    library: Library,
    numbers: np.ndarray,
    seed: int | None,
) -> FactorGraph:
    """The data block draws from the stream of the `seed`, and in a batch from one for each of the `numbers`.

    Raises `BadDatasets` if some data sets are invalid, and `UnlikeDatasets` if they cannot share a graph.
    """
    data, batched = _with_data_block(program, data, batched, library, numbers if batched else None, seed)
    defined = {relation.target.name for relation, _ in walk.relations(program.model)}
    covariates = {name: data[name].reshape(len(numbers), -1) for name in batched if name not in defined}
    refused = np.zeros(len(numbers), bool)  # the data sets whose zeros may be padding that fails a check, as a divisor
    while True:
        doubtful = {name: np.isnan(x) | ((x == 0) & refused[:, None]) for name, x in covariates.items()}
        try:
            return FactorGraph(_padded(program, data, batched, library, {k: x for k, x in doubtful.items() if x.any()}))
        except UnlikeDatasets:
            raise
        except ModelError as error:
            errors = error.errors if isinstance(error, BadDatasets) else dict.fromkeys(range(len(numbers)), error)
            has_padding = any(np.isnan(data[name]).any() for name in batched if name in defined)
            if not has_padding or refused[list(errors)].all():
                raise
            refused[list(errors)] = True


def _padded(
    program: Program,
    data: Mapping[str, np.ndarray],
    batched: Collection[str],
    library: Library,
    doubtful: Mapping[str, np.ndarray],
) -> Relations:
    padded = Padded(data, {})
    try:
        if doubtful:
            padded = fill_padding(program.model, program.declarations, data, batched, library, doubtful)
    except (BadDatasets, UnlikeDatasets):
        raise
    except ModelError:
        pass  # a doubtful cell shapes the graph, or the model has a fault that the data as given will show
    relations = Relations(program.model, program.declarations, padded.data, batched, library)
    for name, unset in padded.unset.items():
        relations.arrays[name].unset = unset
    return relations


def _with_data_block(
    program: Program,
    data: Mapping[str, np.ndarray],
    batched: Collection[str],
    library: Library,
    numbers: np.ndarray | None,
    seed: int | None,
) -> tuple[Mapping[str, np.ndarray], Collection[str]]:
    """The data and the names that are batched, with the variables that the block defines."""
    if not program.data:
        return data, batched
    defined = {relation.target.name for relation, _ in walk.relations(program.data)}
    declared = [
        variable
        for variable in program.declarations
        if variable.name in defined or all(own.name in data for own in walk.variables(variable))
    ]
    relations = Relations(program.data, declared, data, batched, library)
    require_alike(*(statement.array.given(statement.cells) for statement in relations.leaves))  # they place the noise
    joint = FactorGraph(relations)
    if joint.latents:
        latent = joint.latents[0]
        problem = f"{latent.label} has an observed descendant in the data block, which only simulates forwards"
        raise DataError(problem, latent.statement.relation.span, "Move these relations to the model block.")
    arrays = [array for array in relations.arrays.values() if array.statements]
    values = _evaluate([joint.value(array) for array in arrays], numbers, seed)
    for array, x in zip(arrays, values, strict=True):
        for statement in array.statements:
            refuse(np.isnan(x[..., statement.cells]), functools.partial(_not_a_number, statement))
    made = {a.name: x.reshape(x.shape[:-1] + a.shape) for a, x in zip(arrays, values, strict=True)}
    return {**data, **made}, {*batched, *(a.name for a, x in zip(arrays, values, strict=True) if x.ndim > 1)}


def _not_a_number(statement: Statement, at: tuple[int, ...]) -> ModelError:
    problem = f"{statement.array.label(int(statement.cells[at[-1]]))} is not a number in the data block"
    return DataError(problem, statement.relation.span, "Check the values that it is drawn or computed from.")


def _evaluate(nodes: list[Node], numbers: np.ndarray | None, seed: int | None) -> list[np.ndarray]:
    random = [node for node in nodes if node.leaves]
    drawn = dict(zip(random, _draw(random, numbers, seed) if random else (), strict=True))
    ev = Evaluator.on_host({})
    return [drawn[node] if node.leaves else ev(node) for node in nodes]


def _draw(nodes: list[Node], numbers: np.ndarray | None, seed: int | None) -> list[np.ndarray]:
    words = _UNSEEDED if seed is None else np.frombuffer(hashlib.sha256(f"data {seed}".encode()).digest()[:8], "<u4")
    arguments = Arguments(nodes)

    def draw(number: jax.Array | None, own: dict[str, jax.Array], shared: dict[str, jax.Array]) -> list[jax.Array]:
        ev, stream = Evaluator.traced({}, arguments, own | shared), RandomStream.from_words(words)
        ev.stream = stream if number is None else stream.at(number)
        return list(map(ev, nodes))

    with jax.enable_x64(True):
        each = draw if numbers is None else jax.vmap(draw, (0, 0, None))
        return [np.asarray(x) for x in jax.jit(each)(numbers, arguments.batched, arguments.shared)]
