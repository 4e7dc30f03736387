"""Rewrites relations so that their summaries, and the number of cases, keep their fitted values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from jaxgibbs.compiler.plates import Plate
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Call, Expression, Loop, Number, Relation, Variable
from jaxgibbs.library.backend import Backend
from jaxgibbs.library.functions import rank
from jaxgibbs.library.records import Array, Domain, Function
from jaxgibbs.predict.as_fitted import AS_FITTED, as_fitted
from jaxgibbs.predict.design import Design
from jaxgibbs.predict.reductions import Reduction, Reductions
from jaxgibbs.predict.rewriting import Loops, is_range, measures, with_children, with_right_side
from jaxgibbs.predict.summaries import Findings, Summaries


def _rank_among(xp: Backend, new: Array, fitted: Array) -> Array:
    """The place that each new value would take among the fitted ones. A fitted case keeps its place in a tie."""
    zero = xp.zeros_like(new[..., :1] + fitted[..., :1])  # has the leading axes of both
    new, fitted, both = new + zero, fitted + zero, min(new.shape[-1], fitted.shape[-1])
    places = rank(xp, xp.concatenate([new, fitted], axis=-1))[..., : new.shape[-1]] - rank(xp, new) + 1
    first = xp.where(new[..., :both] == fitted[..., :both], rank(xp, fitted)[..., :both], places[..., :both])
    return xp.concatenate([first, places[..., both:]], axis=-1)


RANK_AMONG = Function("rank" + AS_FITTED, _rank_among, (1, 1), lambda new, _: new, Domain(1, whole=True), False)


class Freezer:
    """`kept` counts the fitted things that are left on each plate that has new ones."""

    def __init__(self, design: Design, summaries: Summaries, kept: Mapping[Plate, int]) -> None:
        self._design, self._findings, self._kept = design, summaries.findings, kept

    def __call__(self, relation: Relation, _: Loops) -> Iterator[Relation | Loop]:
        """A new group has no fitted mean, and takes that of the new data.

        So the relation is split in two, each in a loop that runs once for its own rows and never for the others.
        """
        if (found := self._findings.get(relation)) is None:
            yield relation
            return
        kept = self._kept
        possible = [
            own for own in found.all if own.expression in found.summaries and 0 not in map(kept.get, own.within)
        ]
        reductions = found.reductions
        # Reading a variable that holds a summary needs no split, unless a size goes with it.
        splitting = [
            own
            for own in possible
            if own.expression in found.direct or reductions.sizes(own.across) or reductions.counts(own.across, own.keys)
        ]
        keys = {k.text: (k, kept[k.plate]) for own in splitting for k in own.keys if k.plate and k.plate in kept}
        for are_old in itertools.product((True, False), repeat=len(keys)):
            old = dict(zip(keys, are_old, strict=True))
            held = [own for own in possible if all(old.get(key.text, True) for key in own.keys)]
            item: Relation | Loop = self._frozen(relation, found, held)
            for text, (key, count) in keys.items():
                span = key.expression.span
                applies = Call("<=" if old[text] else ">", (key.expression, Number(count, span)), span)
                counter = f"{text} is {'fitted' if old[text] else 'new'}"
                item = Loop(counter, Call(":", (Number(1, span), applies), span), (item,), span)
            yield item

    def _frozen(self, relation: Relation, found: Findings, held: list[Reduction]) -> Relation:
        design, reductions = self._design, found.reductions
        counters, upstream = design.counters[relation], design.upstream.get(relation, set())
        direct = {own.expression: own for own in held if found.direct.get(own.expression) is own}
        # A size goes with the sums beside it: in `sum(mu[]) / N` both are new, and in `sum(x[]) / N` both are fitted.
        following = {plate for own in found.all if own not in held for plate in own.across}
        sizes = reductions.sizes(upstream - following)
        sizes.update(size for own in held for size in reductions.counts(own.across - following, own.keys))

        def ranks_the_cases(call: Call) -> bool:
            within = [key.plate for key in reductions.keys([call])]
            return not upstream.isdisjoint(reductions.axes[call]) and design.plates.isdisjoint(within)

        def change(part: Expression) -> Expression:
            if part in direct:
                return as_fitted(part, counters, self._of_the_row(reductions, direct[part]))
            if part in found.rescaled:
                at, rescale = found.rescaled[part]
                values = walk.children(part)[at]
                fitted = (as_fitted(own, counters) for own in (values, part))
                return Call(rescale.name, (change(values), *fitted), part.span)
            if part in sizes:
                return as_fitted(part, counters, [key.expression for key in reductions.keys(walk.children(part))])
            if is_range(part) or measures(part):
                return part
            if isinstance(part, Variable) and part.subscripts:  # a subscript on a plate selects among the new things
                own = (at and (at if plate in design.plates else change(at)) for plate, at in design.subscripts(part))
                return replace(part, subscripts=tuple(own))
            if isinstance(part, Call) and part.name == "rep":
                return replace(part, arguments=(change(part.arguments[0]), *part.arguments[1:]))
            if isinstance(part, Call) and part.name == "rank" and ranks_the_cases(part):
                (values,) = part.arguments
                return Call(RANK_AMONG.name, (change(values), as_fitted(values, counters)), part.span)
            return with_children(part, change)

        return with_right_side(relation, change)

    def _of_the_row(self, reductions: Reductions, reduction: Reduction) -> list[Expression]:
        """What a summary reads of the case at hand, as the first `x` in `sum(step(x[i] - x[]))`. That stays new."""
        keys = {key.text for key in reduction.keys}
        return [
            part
            for part in walk.variables(reduction.expression)
            if part not in reduction.reads
            for plate, at in self._design.subscripts(part)
            if plate in self._design.cases and at and reductions.is_counter(at) and at.span.text not in keys
        ]
