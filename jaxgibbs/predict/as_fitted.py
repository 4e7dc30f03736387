"""Copies of variables that have the fitted data and draws, for a prediction to read beside the new ones."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Expression, Loop, Program, Relation, Variable
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.rewriting import Body, E, names_in, only, with_children, with_right_side

AS_FITTED = " as fitted"  # ends the name of a copy


def as_fitted(expression: E, counters: Collection[str], new: Collection[Expression] = ()) -> E:
    """The expression with all its variables as fitted, except within the parts in `new`."""
    if expression in new:
        return expression
    expression = with_children(expression, lambda child: as_fitted(child, counters, new))
    if isinstance(expression, Variable) and (expression.subscripts or expression.name not in counters):
        return replace(expression, name=expression.name + AS_FITTED)
    return expression


def with_fitted_copies(fitted: FittedModel, program: Program) -> tuple[Program, dict[str, np.ndarray]]:
    """Defines the copies that a program reads. It gains the relations of the unknown ones, and the rest are data."""
    read = {name.removesuffix(AS_FITTED) for name in walk.names(program) if name.endswith(AS_FITTED)}
    names = fitted.lineage.ancestors(read, stop=fitted.constants) & fitted.arrays.keys()
    unknown = names - fitted.constants
    declared = [own for own in fitted.program.declarations if own.name in unknown]
    data = {name: fitted.data[name] for name in (names | names_in(declared)) & fitted.data.keys()}
    data |= {name: fitted.constant(name) for name in names - unknown - data.keys()}
    declarations = (*program.declarations, *(as_fitted(own, ()) for own in declared))
    model = (*program.model, *_copied(only(fitted.program.model, unknown)))
    return replace(program, declarations=declarations, model=model), {n + AS_FITTED: x for n, x in data.items()}


def _copied(body: Body, counters: tuple[str, ...] = ()) -> Iterator[Relation | Loop]:
    for item in body:
        if isinstance(item, Loop):
            inner = tuple(_copied(item.body, (*counters, item.counter)))
            yield replace(item, values=as_fitted(item.values, counters), body=inner)
        else:
            relation = with_right_side(item, functools.partial(as_fitted, counters=counters))
            yield replace(relation, target=as_fitted(item.target, counters))
