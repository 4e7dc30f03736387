"""Interweaves the centred and the non-centred form of random effects, cell by cell, for the gradient block.

An effect u with prior mean m and precision t gets the coordinate z in u = (t m + h) / (t + i) + z / sqrt(t + i), where
warm-up learns the information i and the pull h of the data below it. With no data this is the non-centred form, with
much data the centred one, and z is close to standard normal whatever t is, so no funnel remains.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import recursion
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import SYMBOLIC, Value
from jaxgibbs.kernels import schedule
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.library.records import POSITIVE, REAL
from jaxgibbs.planner import conjugate
from jaxgibbs.planner.board import Declined, Tuning
from jaxgibbs.program.coordinates import Coordinates, chart

_SUMS = ("u", "u2", "slope", "slope2", "stein", "stein2", "log_t")
_DEEPEST = 100  # effects in a chain of means, since their transform is sequential


def _normal_prior(piece: Piece) -> tuple[Node, Node] | None:
    """For a vector, each element's precision given the others."""
    law, size = piece.prior.law, piece.leaf.size
    if law.distribution.normal_form is None or piece.prior.observed or law.lower or law.upper:
        return None
    origin = Value(chart(piece, g.literal(0, size)).value, law.shape)
    residual, precision = law.distribution.normal_form(SYMBOLIC, origin, *law.parameters)
    if law.shape:
        precision = precision.rearranged(np.arange(law.shape[0]) * (law.shape[0] + 1))
    return (-residual).flat(piece.rows), precision.flat(piece.rows)


def _conjugate_prior(piece: Piece) -> tuple[Node, Node] | None:
    """The normal law that touches a gamma density of the log, or a beta density of the logit, at its mode."""
    family = "beta" if piece.upper.range.upper <= 1 else "gamma"
    if piece.space != "interval" or piece.lower.range.upper != 0 or (family == "gamma") == piece.upper.finite:
        return None
    try:
        a, b = conjugate.coefficients([piece.prior], piece, family)
    except Declined:
        return None
    a, b = g.apply("+", a, 1), g.apply("+", b, 1) if family == "beta" else g.apply("neg", b)
    if not a.leaves or g.literal_value(b) == 0:
        return None
    precision = g.apply("/", g.apply("product", a, b), g.apply("+", a, b)) if family == "beta" else a
    return g.apply("log", g.apply("/", a, b)), precision


def _choose(pieces: Sequence[Piece], hidden: frozenset[Leaf]) -> dict[Piece, tuple[Node, Node]]:
    """The mean and precision, in its own coordinates, of each piece whose prior has an unknown scale."""
    unbounded = [p for p in pieces if p.lower.range.upper in (-np.inf, 0) and p.prior.density.leaves != {p.leaf}]
    priors = {p: prior for p in unbounded if (prior := _normal_prior(p) or _conjugate_prior(p))}
    chosen = {p: (m, t) for p, (m, t) in priors.items() if t.leaves and not (m.leaves | t.leaves) & hidden}
    if not chosen:
        return {}
    levels = recursion.levels_of([(piece.leaf, g.apply("+", *prior)) for piece, prior in chosen.items()])
    return {piece: chosen[piece] for piece, level in zip(chosen, levels, strict=True) if level.max() < _DEEPEST}


class Rescaled:
    """Coordinates for some pieces, with their effects rescaled. No transform may read the `hidden` leaves."""

    def __init__(self, pieces: Sequence[Piece], hidden: frozenset[Leaf]) -> None:
        plain, priors = Coordinates(pieces), _choose(pieces, hidden)
        self.leaf, self.effects, charts = plain.leaf, list(priors), dict(plain.charts)
        own = {piece: Leaf("effect", piece.leaf.size) for piece in priors}
        charts |= {piece: chart(piece, leaf) for piece, leaf in own.items()}
        values = g.Substitution({piece.leaf: charts[piece].value for piece in pieces})
        inverses, bodies, slopes = {piece: charts[piece].inverse for piece in pieces}, {}, []
        self.needs: list[Node | Index] = []
        if priors:
            self._places = Index.of(np.concatenate([plain.places[piece] for piece in priors]))
            self._information, self._pull = (Leaf("learned", self._places.size, d) for d in (POSITIVE, REAL))
            self._prior = [g.concat(x) for x in ([inverses[p] for p in priors], *zip(*priors.values(), strict=True))]
            self.needs = [*self._prior, self._places]
        ends = np.cumsum([0] + [piece.leaf.size for piece in priors])
        for k, (piece, (mean, precision)) in enumerate(priors.items()):
            information, pull = (g.take(x, np.arange(ends[k], ends[k + 1])) for x in (self._information, self._pull))
            total = g.apply("+", precision, information)
            centre = g.apply("/", g.apply("+", g.apply("product", precision, mean), pull), total)
            root, z = g.apply("sqrt", total), g.take(self.leaf, plain.places[piece])
            bodies[own[piece]] = values(g.apply("+", centre, g.apply("/", z, root)))
            inverses[piece] = g.apply("product", g.apply("-", inverses[piece], centre), root)
            slopes.append(values(g.apply("*", -0.5, g.apply("log", total))))
        solved = g.Substitution(recursion.resolve(bodies))
        self.values = {piece.leaf: solved(charts[piece].value) for piece in pieces}
        self.jacobians = [*map(solved, slopes), *(solved(charts[piece].log_jacobian) for piece in pieces)]
        self.inside = g.all_of(g.reduce("min", x, x.size) for x in (solved(charts[piece].inside) for piece in pieces))
        self.inverse = g.concat(list(inverses.values()))

    def initial_tuning(self) -> Tuning:
        if not self.effects:
            return {}
        sums = {name: np.zeros(self._places.size) for name in ("pull", *_SUMS)}
        return sums | {"information": np.ones(self._places.size), "seen": np.zeros(1)}

    def tuned(self, ev: Evaluator, tuning: Tuning) -> Evaluator:
        return ev.given({self._information: tuning["information"], self._pull: tuning["pull"]}) if self.effects else ev

    def observe(self, ev: Evaluator, gradient: Any, tuning: Tuning) -> Tuning:
        """Adds a state, and the slope of the log likelihood there, which is the gradient less the prior's part."""
        if not self.effects:
            return {}
        xp, (u, mean, precision) = ev.xp, map(ev, self._prior)
        whole = ev.take(gradient, self._places) * xp.sqrt(precision + tuning["information"])
        slope = whole + precision * (u - mean)
        sums = {"u": u, "slope": slope, "stein": slope * whole}
        sums |= {f"{name}2": x * x for name, x in sums.items()} | {"log_t": xp.log(precision), "seen": 1}
        return {name: tuning[name] + x for name, x in sums.items()}

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> tuple[Tuning, Any]:
        """The new tuning, and by how much it magnifies each coordinate."""
        if not self.effects:
            return {}, 1.0
        means = {name: tuning[name] / tuning["seen"] for name in _SUMS}
        spread, variance, noise = (
            xp.mean(xp.maximum(means[f"{name}2"] - means[name] ** 2, 0.0), axis=1) for name in ("u", "slope", "stein")
        )
        u, slope, stein, typical = (xp.mean(means[name], axis=1) for name in ("u", "slope", "stein", "log_t"))
        typical, old = xp.exp(typical), tuning["information"][:, 0]
        # Under a normal likelihood of u alone the variance of its slope is i^2 / (t + i). Other unknowns add to that
        # variance, so two more estimates cap the result: Stein's identity, and the secant of a chain that still drifts.
        information = 0.5 * (variance + xp.sqrt(variance * (variance + 4 * typical))) + 1e-12 * typical
        cap = xp.maximum(stein + 3 * xp.sqrt(noise / xp.sum(tuning["seen"], axis=1)), 0.1 * information)
        information = xp.minimum(information, xp.where(clock.within(schedule.EARLY - 1), xp.sqrt(variance / spread), cap))
        usable = clock.within(schedule.SHAPE) & xp.isfinite(information) & (variance > 0)
        information = xp.where(usable, information, old)
        pull = xp.where(usable, information * u + slope, tuning["pull"][:, 0])
        factors = xp.nan_to_num(xp.sqrt((typical + information) / (typical + old)), nan=1.0)
        order = np.full(self.leaf.size, self._places.size)
        order[self._places.array] = np.arange(self._places.size)
        new = {name: xp.zeros_like(tuning[name]) for name in (*means, "seen")}
        new |= {"information": new["u"] + information[:, None], "pull": new["u"] + pull[:, None]}
        return new, xp.concatenate([factors, xp.ones_like(factors[:, :1])], axis=1)[:, order]
