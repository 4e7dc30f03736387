"""WinBUGS's transformed data: a node that is computed from the data with `<-`, and also has a `~`.

Such a model is restated as JAGS would have it, with the computation in the data block.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxgibbs.compiler.cycles import names_read
from jaxgibbs.compiler.layout import Array, Statement
from jaxgibbs.errors import ModelError, Span
from jaxgibbs.graph.nodes import ordered
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Deterministic, Number, Program, Relation, Stochastic, Variable


class ComputedObservation(ModelError):
    """Some cells have both kinds of relation. `given` names the data."""

    computed: frozenset[Span]  # the places of the `<-` relations of those cells
    observed: Relation
    label: str
    leaves_gaps: bool  # whether the variable is larger than the part that is computed
    array: Array
    given: frozenset[str]


def refuse_computed_observations(statements: Sequence[Statement], arrays: Mapping[str, Array]) -> None:
    """Of the statements of one variable."""
    drawn = [own for own in statements if isinstance(own.relation, Stochastic)]
    if len(drawn) in (0, len(statements)):
        return
    array, owner = drawn[0].array, np.full(drawn[0].array.size, -1)
    for k, own in enumerate(drawn):
        owner[own.cells] = k
    if not (both := [own for own in statements if own not in drawn and (owner[own.cells] >= 0).any()]):
        return
    cell = int(both[0].cells[(owner[both[0].cells] >= 0).argmax()])
    first, second = sorted((both[0].relation, drawn[owner[cell]].relation), key=lambda own: own.span.start)
    error = ComputedObservation(
        f"{array.label(cell)} is defined twice, here and on line {first.span.line}",
        second.span,
        "Give each node one relation. To transform data before it is modelled, compute it in a data { } block, "
        'or give dialect="winbugs".',
    )
    error.computed, error.observed = frozenset(own.relation.span for own in both), drawn[owner[cell]].relation
    corner = np.unravel_index(np.concatenate([own.cells for own in both]), array.extents)
    error.leaves_gaps = array.data is None and tuple(int(axis.max()) + 1 for axis in corner) != array.extents
    error.label, error.array = array.label(cell), array
    error.given = frozenset(name for name, own in arrays.items() if own.data is not None)
    raise error


def with_data_block(program: Program, clash: ComputedObservation) -> Program:
    """The program with those `<-` relations, and the ones that they read, moved to its data block."""
    relations = list(walk.relations(program.model))
    by_name: dict[str, list[Relation]] = {}
    for relation, _ in relations:
        if isinstance(relation, Deterministic):
            by_name.setdefault(relation.target.name, []).append(relation)
    computed: list[Relation] = [
        own for own, _ in relations if isinstance(own, Deterministic) and own.span in clash.computed
    ]
    if not computed:  # the clash is within the data block
        raise clash
    moved = set(ordered(computed, lambda own: [r for name in names_read(own) for r in by_name.get(name, ())]))
    unknown = set(walk.stochastic_names(program.model)) - clash.given - by_name.keys()
    for relation, loops in relations:
        if relation in moved and (read := unknown.intersection(names_read(relation)) - {x.counter for x in loops}):
            remedy = f"A node with a ~ may be computed from data alone, but this one depends on {min(read)}."
            raise ModelError(clash.problem, clash.span, remedy)
    array, span, declarations = clash.array, clash.observed.span, program.declarations
    if clash.leaves_gaps and all(own.name != array.name for own in declarations):
        declarations += (Variable(array.name, tuple(Number(n, span) for n in array.shape), span),)
    data = walk.rewritten(program.model, lambda own, _: [own] if own in moved else [])
    model = walk.rewritten(program.model, lambda own, _: [] if own in moved else [own])
    return replace(program, declarations=declarations, data=program.data + data, model=model)
