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
from jaxgibbs.graph.symbolic import SYMBOLIC, lift
from jaxgibbs.kernels import schedule
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.library.records import POSITIVE, REAL
from jaxgibbs.planner.board import Tuning
from jaxgibbs.program.coordinates import Coordinates

_DEEPEST = 100  # effects in a chain of means, since their transform is sequential


def _prior(piece: Piece) -> tuple[Node, Node] | None:
    """The mean and precision of a free real scalar with a normal prior, or one like it."""
    law = piece.prior.law
    if law.distribution.normal_form is None or law.shape or piece.leaf.range != REAL or law.lower or law.upper:
        return None
    residual, precision = law.distribution.normal_form(SYMBOLIC, lift(0.0), *law.parameters)
    return (-residual).flat(piece.rows), precision.flat(piece.rows)


def _choose(pieces: Sequence[Piece], hidden: frozenset[Leaf]) -> dict[Piece, tuple[Node, Node]]:
    priors = {piece: prior for piece in pieces if (prior := _prior(piece))}
    chosen = {p: (m, t) for p, (m, t) in priors.items() if t.leaves and not (m.leaves | t.leaves) & hidden}
    if not chosen:
        return {}
    levels = recursion.levels_of([(piece.leaf, g.apply("+", *prior)) for piece, prior in chosen.items()])
    return {piece: chosen[piece] for piece, level in zip(chosen, levels, strict=True) if level.max() < _DEEPEST}


class Rescaled:
    """Coordinates for some pieces, with their effects rescaled. No transform may read the `hidden` leaves."""

    def __init__(self, pieces: Sequence[Piece], hidden: frozenset[Leaf]) -> None:
        plain, priors = Coordinates(pieces), _choose(pieces, hidden)
        self.leaf, self.effects, self.inside = plain.leaf, list(priors), plain.inside
        self.values, inverses = plain.values, {piece: chart.inverse for piece, chart in plain.charts.items()}
        self.jacobians = [chart.log_jacobian for chart in plain.charts.values()]
        self.needs: list[Node | Index] = []
        if priors:
            self._places = Index.of(np.concatenate([plain.places[piece] for piece in priors]))
            count = self._places.size
            self._information, self._pull = Leaf("information", count, POSITIVE), Leaf("pull", count)
            ends = np.cumsum([0] + [piece.leaf.size for piece in priors])
            bodies, totals = {}, []
            for k, (piece, (mean, precision)) in enumerate(priors.items()):
                information, pull = (
                    g.take(x, np.arange(ends[k], ends[k + 1])) for x in (self._information, self._pull)
                )
                total = g.apply("+", precision, information)
                centre = g.apply("/", g.apply("+", g.apply("product", precision, mean), pull), total)
                root = g.apply("sqrt", total)
                bodies[piece.leaf] = g.apply("+", centre, g.apply("/", self.values.pop(piece.leaf), root))
                inverses[piece] = g.apply("product", g.apply("-", piece.leaf, centre), root)
                totals.append(total)
            self.values |= recursion.resolve({leaf: g.Substitution(self.values)(x) for leaf, x in bodies.items()})
            self.jacobians += [
                g.Substitution(self.values)(g.apply("*", -0.5, g.apply("log", total))) for total in totals
            ]
            self._prior = [g.concat(nodes) for nodes in ([p.leaf for p in priors], *zip(*priors.values(), strict=True))]
            self.needs = [*self._prior, self._places]
        self.inverse = g.concat(list(inverses.values()))

    def initial_tuning(self) -> Tuning:
        if not self.effects:
            return {}
        sums = {name: np.zeros(self._places.size) for name in ("pull", "u", "slope", "slope2", "log_t")}
        return sums | {"information": np.ones(self._places.size), "seen": np.zeros(1)}

    def tuned(self, ev: Evaluator, tuning: Tuning) -> Evaluator:
        return ev.given({self._information: tuning["information"], self._pull: tuning["pull"]}) if self.effects else ev

    def observe(self, ev: Evaluator, gradient: Any, tuning: Tuning) -> Tuning:
        """Adds a state, and the slope of the log likelihood there, which is the gradient less the prior's part."""
        if not self.effects:
            return {}
        xp, (u, mean, precision) = ev.xp, map(ev, self._prior)
        slope = ev.take(gradient, self._places) * xp.sqrt(precision + tuning["information"]) + precision * (u - mean)
        sums = {"u": u, "slope": slope, "slope2": slope * slope, "log_t": xp.log(precision), "seen": 1}
        return {name: tuning[name] + x for name, x in sums.items()}

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> tuple[Tuning, Any]:
        """The new tuning, and by how much it magnifies each coordinate."""
        if not self.effects:
            return {}, 1.0
        means = {name: tuning[name] / tuning["seen"] for name in ("u", "slope", "slope2", "log_t")}
        variance = xp.mean(xp.maximum(means["slope2"] - means["slope"] ** 2, 0.0), axis=1)
        u, slope, typical = (xp.mean(means[name], axis=1) for name in ("u", "slope", "log_t"))
        typical, old = xp.exp(typical), tuning["information"][:, 0]
        # Under a normal likelihood the variance of its slope is i^2 / (t + i).
        information = 0.5 * (variance + xp.sqrt(variance * (variance + 4 * typical))) + 1e-12 * typical
        usable = clock.within(schedule.SHAPE) & xp.isfinite(information) & (variance > 0)
        information = xp.where(usable, information, old)
        pull = xp.where(usable, information * u + slope, tuning["pull"][:, 0])
        factors = xp.nan_to_num(xp.sqrt((typical + information) / (typical + old)), nan=1.0)
        order = np.full(self.leaf.size, self._places.size)
        order[self._places.array] = np.arange(self._places.size)
        new = {name: xp.zeros_like(tuning[name]) for name in (*means, "seen")}
        new |= {"information": new["u"] + information[:, None], "pull": new["u"] + pull[:, None]}
        return new, xp.concatenate([factors, xp.ones_like(factors[:, :1])], axis=1)[:, order]
