"""The pointwise log-likelihood that `az.loo` and `az.compare` read, and the deviance information criterion."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.compiled import Compiled, building
from jaxgibbs.compiler.joint import Joint, Piece
from jaxgibbs.errors import ModelError
from jaxgibbs.estimate.draws import extent, map_draws, read_draws, with_groups
from jaxgibbs.estimate.problem import work_of
from jaxgibbs.estimate.summing import Summed, interacting
from jaxgibbs.estimate.terms import Term, evidence_cells, terms_of
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.planner.board import Declined, by_variable, leaves_of
from jaxgibbs.results.fit import Fit, make_fit
from jaxgibbs.results.observed import aligned

SEVERAL = "observed"  # the variable's name when the points are of several responses


def _sum(pieces: list[Piece], terms: list[Term]) -> Summed:
    """Sums out states that belong to cases. One that all cases share, such as a change point, is a parameter."""
    near = [term for term in terms if term.node.leaves & leaves_of(pieces)]
    if any(not term.observed and term.piece not in pieces for term in near):
        raise Declined("other unknowns depend on it")
    summed = Summed(pieces, near)
    if summed.size == 1 and not summed.chained:
        raise Declined("it would leave one point")
    return summed


def _sums(joint: Joint, terms: list[Term]) -> list[Summed]:
    """Takes the largest variables first, and tries again those whose descendants have since been taken."""
    variables = by_variable(piece for piece in joint.pieces if piece.discrete)
    variables.sort(key=lambda pieces: -sum(piece.leaf.size for piece in pieces))
    sums: list[Summed] = []
    taken: list[Piece] = []
    for pieces in variables * 2:
        if pieces[0] not in taken:
            with contextlib.suppress(Declined):
                joined = [p for own in interacting(taken + pieces, terms) if set(own) & set(pieces) for p in own]
                sums = [_sum(joined, terms), *(own for own in sums if not set(own.pieces) & set(joined))]
                taken += pieces
    return sums


class _Points:
    """The independent points of the likelihood: observed nodes, and the sets of them that summed-out states join."""

    def __init__(self, joint: Joint) -> None:
        terms = terms_of(joint)
        chosen = [own.pieces for own in _sums(joint, terms)]
        terms = [term for term in terms if term.observed or any(term.piece in own for own in chosen)]
        self._sums: list[Summed] = []
        for pieces in chosen:
            self._sums.append(Summed(pieces, terms))
            terms = self._sums[-1].outside
        # An indicator has no density of its own: its evidence is in the row of the node that it censors.
        self._rows = [term for term in terms if not term.is_indicator]
        offsets = np.cumsum([0, *(term.rows.size for term in self._rows), *(own.size for own in self._sums)])
        members = [(term, offsets[k] + np.arange(term.rows.size)) for k, term in enumerate(self._rows)]
        for offset, own in zip(offsets[len(self._rows) :], self._sums, strict=False):
            members += [(t, offset + units) for t, units in zip(own.inside, own.units, strict=True) if t.observed]
        if not members:
            raise ModelError(
                "the model has no observed node, so it has no likelihood", None, "Put the responses in the data."
            )
        self._lay_out(joint, members)
        roots = [*(term.node for term in self._rows), *(own.table for own in self._sums)]
        read = frozenset().union(*(root.leaves for root in roots)) - leaves_of(p for own in chosen for p in own)
        self.pieces = [piece for piece in joint.pieces if piece.leaf in read]
        self._arguments = Arguments([*roots, self._order, *(need for own in self._sums for need in own.needs)])
        self._work = work_of(roots) + sum(int(own.candidates) * work_of([own.table]) for own in self._sums)

    def _lay_out(self, joint: Joint, members: list[tuple[Term, np.ndarray]]) -> None:
        """Orders the points by their first observed cell, so that two models of the same data agree point for point."""
        names = sorted({term.name for term, _ in members})
        which = np.concatenate([np.full(at.size, k) for k, (_, at) in enumerate(members)])
        rows, points = (np.concatenate(parts) for parts in zip(*((t.rows, at) for t, at in members), strict=True))
        cells = np.concatenate([term.cells[0] for term, _ in members])
        order = np.lexsort((cells, np.array([names.index(term.name) for term, _ in members])[which]))
        _, firsts, counts = np.unique(points[order], return_index=True, return_counts=True)
        heads, counts = order[np.sort(firsts)], counts[np.argsort(firsts)]
        self._order = Index.of(points[heads])
        self.name, array = names[0] if len(names) == 1 else SEVERAL, joint.arrays[names[0]]
        self.shape, self.labels = array.shape or (1,), []
        if len(names) > 1 or heads.size != array.size:
            self.shape = (heads.size,)
            for head, count in zip(heads, counts, strict=True):
                label = members[which[head]][0].factor.statement.label(int(rows[head]))
                self.labels.append(label + f" and {count - 1} more" * int(count > 1))

    def read(self, fit: Fit) -> dict[str, np.ndarray]:
        return read_draws(fit, [piece.statement.array for piece in self.pieces], "the log-likelihood")

    def __call__(self, draws: Mapping[str, np.ndarray], count: int, total: bool = False) -> np.ndarray:
        """With the axes (draw, point), or summed over the points."""

        def points(ev: Evaluator, number: Any, words: Any) -> list[Any]:
            parts = [*(ev(term.node) for term in self._rows), *(own.log_marginals(ev) for own in self._sums)]
            values = ev.take(jnp.concatenate(parts), self._order)
            return [jnp.sum(values) if total else values]

        sources = {piece.leaf: (draws[piece.name], piece.cells) for piece in self.pieces}
        return map_draws(points, self._arguments, self._work, sources, count)[0]


def _points(compiled: Compiled) -> _Points:
    with building():
        return _Points(compiled.joint)


def needed_names(compiled: Compiled) -> list[str]:
    """The variables that a fit must hold for its log-likelihood."""
    return list(dict.fromkeys(piece.name for piece in _points(compiled).pieces))


def add_log_likelihood(compiled: Compiled, fit: Fit) -> Fit:
    """The fit with a `log_likelihood` group. It has one variable, so ArviZ needs no `var_name`."""
    lead, points = extent(fit), _points(compiled)
    values = points(points.read(fit), lead[0] * lead[1]).reshape(*lead, *points.shape)
    labels = {(points.name, 0): points.labels} if points.labels else compiled.labels
    return with_groups(fit, make_fit({f"log_likelihood/{points.name}": values}, {}, labels=labels))


def align_predictive(compiled: Compiled, fit: Fit) -> Fit:
    """The fit with `posterior_predictive` and `observed_data` cut down to the cells that the likelihood scores."""
    with building():
        evidence = evidence_cells(compiled.joint)
    return aligned(fit, compiled.relations, evidence)


@dataclass(frozen=True)
class DIC:
    """The mean deviance plus an effective number of parameters. Lower is better.

    `penalty` is half the variance of the deviance (Gelman's pV), which no reparameterisation or relabelling changes.
    `plug_in_penalty` is the mean deviance less the deviance at the posterior means (Spiegelhalter's pD). It is NaN if
    the likelihood is conditional on a discrete unknown, whose mean is none of its values.
    """

    mean_deviance: float
    penalty: float
    plug_in_penalty: float

    @property
    def dic(self) -> float:
        return self.mean_deviance + self.penalty

    @property
    def plug_in_dic(self) -> float:
        return self.mean_deviance + self.plug_in_penalty

    def __float__(self) -> float:
        return self.dic

    def __str__(self) -> str:
        text = f"DIC {self.dic:.1f} = mean deviance {self.mean_deviance:.1f} + pV {self.penalty:.1f}"
        return text + f" (plug-in: {self.plug_in_dic:.1f}, pD {self.plug_in_penalty:.1f})" * bool(
            np.isfinite(self.plug_in_dic)
        )


def dic(compiled: Compiled, fit: Fit) -> DIC:
    """From the same likelihood as `add_log_likelihood`."""
    (chains, draws), points = extent(fit), _points(compiled)
    if chains * draws < 2:
        raise ModelError("DIC needs the variance of the deviance, but the fit has one draw", None, "Take more draws.")
    with_means = {name: np.vstack([x, x.mean(axis=0)]) for name, x in points.read(fit).items()}
    deviance = -2 * points(with_means, chains * draws + 1, total=True)
    mean, at_mean = deviance[:-1].mean(), np.nan if any(piece.discrete for piece in points.pieces) else deviance[-1]
    return DIC(float(mean), float(deviance[:-1].var(ddof=1) / 2), float(mean - at_mean))
