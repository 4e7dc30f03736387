"""From a parsed program and its data to the compiled relations of its model block."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator, Mapping

import jax
import numpy as np

from jaxgibbs.compiler.joint import Joint
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.compiler.relations import Library, Relations
from jaxgibbs.compiler.scope import refuse
from jaxgibbs.errors import DataError, ModelError
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Node
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Program

_DEPTH = 200_000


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
    if program.data:
        made = _run_data_block(program, data, batched, library)
        data, batched = {**data, **{name: x for name, (x, _) in made.items()}}, {*batched}
        batched |= {name for name, (_, varies) in made.items() if varies}
    return Relations(program.model, program.declarations, data, batched, library)


def _run_data_block(
    program: Program, data: Mapping[str, np.ndarray], batched: Collection[str], library: Library
) -> dict[str, tuple[np.ndarray, bool]]:
    """The variables that it defines, and whether each differs between data sets."""
    defined = {relation.target.name for relation, _ in walk.relations(program.data)}
    declared = [
        variable
        for variable in program.declarations
        if variable.name in defined or all(own.name in data for own in walk.variables(variable))
    ]
    relations = Relations(program.data, declared, data, batched, library)
    joint = Joint(relations)
    if joint.pieces:
        piece = joint.pieces[0]
        problem = f"{piece.label} has an observed descendant in the data block, which only simulates forwards"
        raise DataError(problem, piece.statement.relation.span, "Move these relations to the model block.")
    arrays = [array for array in relations.arrays.values() if array.statements]
    values = _evaluate([joint.value(array) for array in arrays])
    for array, x in zip(arrays, values, strict=True):
        for statement in array.statements:
            refuse(np.isnan(x[..., statement.cells]), functools.partial(_not_a_number, statement))
    return {a.name: (x.reshape(x.shape[:-1] + a.shape), x.ndim > 1) for a, x in zip(arrays, values, strict=True)}


def _not_a_number(statement: Statement, at: tuple[int, ...]) -> ModelError:
    problem = f"{statement.array.label(int(statement.cells[at[-1]]))} is not a number in the data block"
    return DataError(problem, statement.relation.span, "Check the values that it is drawn or computed from.")


def _evaluate(nodes: list[Node]) -> list[np.ndarray]:
    if not any(node.leaves for node in nodes):
        return list(map(Evaluator.on_host({}), nodes))

    def draw() -> list[jax.Array]:
        # One fixed stream, so that a model and a seed always give the same fit.
        ev = Evaluator.traced({})
        ev.stream = Noise.from_words(np.array([0x6A09E667, 0xBB67AE85], np.uint32))
        return list(map(ev, nodes))

    with jax.enable_x64(True):
        return [np.asarray(x) for x in jax.jit(draw)()]
