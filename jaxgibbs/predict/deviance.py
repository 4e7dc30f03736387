"""The deviance information criterion, and each point's residual deviance and leverage.

The leverage of a point is its mean deviance less its deviance at the posterior mean of its fitted value. Their sum is
the pD that evidence synthesis reports, which does not depend on how the model above the fitted values is written.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.analysis.terms import Term
from jaxgibbs.compiled.draws import extent, sources_of
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler import masking
from jaxgibbs.compiler.factors import make_factor
from jaxgibbs.errors import ModelError, warn
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import Value, elementwise, reduced
from jaxgibbs.predict.points import Heads, Points, fingerprint, trick_note
from jaxgibbs.predict.scores import scoring
from jaxgibbs.results.fit import Fit

if TYPE_CHECKING:
    import pandas as pd


class _Family(NamedTuple):
    """How a distribution's parameters give its fitted value, and how that gives back the parameter at `place`."""

    place: int
    fitted: Callable[..., Value]  # (*parameters)
    parameter: Callable[..., Value]  # (the fitted value, *parameters)


def _shares(weights: Value) -> Value:
    return weights / reduced("sum", weights)


_LOCATION = _Family(0, lambda m, *_: m, lambda m, *_: m)
_FAMILIES = {
    **dict.fromkeys(("dnorm", "dt", "dlogis", "ddexp", "dmnorm", "dmnorm.vcov", "dmt", "dpois", "dbern"), _LOCATION),
    "dbin": _Family(0, lambda p, n: p * n, lambda m, p, n: m / elementwise("maximum", n, 1)),
    "dnegbin": _Family(0, lambda p, r: r * (1 - p) / p, lambda m, p, r: r / (r + m)),
    "dmulti": _Family(0, lambda w, n: _shares(w) * n, lambda m, w, n: m + (n < 1)),
    "dcat": _Family(0, _shares, lambda m, w: m),
    "dexp": _Family(0, lambda rate: 1 / rate, lambda m, rate: 1 / m),
    "dgamma": _Family(1, lambda shape, rate: shape / rate, lambda m, shape, rate: shape / m),
    "dlnorm": _Family(0, lambda m, t: elementwise("exp", m), lambda m, *_: elementwise("log", m)),
}
_COLUMNS = ("deviance", "residual_deviance", "leverage", "fitted", "residual")


@dataclass(frozen=True, eq=False)
class DIC:
    """The mean deviance plus an effective number of parameters. Lower is better.

    `penalty` is half the variance of the deviance (Gelman's pV), which no reparameterisation or relabelling changes.
    `plug_in_penalty` is the mean deviance less the deviance at the posterior means (Spiegelhalter's pD). It is NaN if
    the likelihood is conditional on a discrete unknown, whose mean is none of its values. `fitted_penalty` is pD at
    the mean fitted values. `tricks` names the variables that bring the constant of a zeros or ones trick.
    """

    mean_deviance: float
    penalty: float
    plug_in_penalty: float
    tricks: tuple[str, ...]
    fingerprint: str = field(repr=False)  # of the observations, in any order
    _heads: Heads = field(repr=False)
    _table: np.ndarray = field(repr=False)  # (column, point)

    @property
    def dic(self) -> float:
        return self.mean_deviance + self.penalty

    @property
    def plug_in_dic(self) -> float:
        return self.mean_deviance + self.plug_in_penalty

    @property
    def fitted_penalty(self) -> float:
        return float(self._table[_COLUMNS.index("leverage")].sum())

    @property
    def fitted_dic(self) -> float:
        return self.mean_deviance + self.fitted_penalty

    @property
    def residual_deviance(self) -> float:
        """The mean deviance less that of a model which fits each point exactly. Compare it with the points' number."""
        return float(self._table[_COLUMNS.index("residual_deviance")].sum())

    @property
    def size(self) -> int:
        return self._table.shape[1]

    @property
    def points(self) -> pd.DataFrame:
        """A row for each point. `residual` is the root of its residual deviance, with the sign of its error."""
        import pandas as pd

        columns = {"response": self._heads.names, **dict(zip(_COLUMNS, self._table, strict=True))}
        return pd.DataFrame(columns, pd.Index(self._heads.labels, name="node"))

    @property
    def responses(self) -> pd.DataFrame:
        """A row for each observed variable, and one for their total. Its pD is at the mean fitted values."""
        import pandas as pd

        parts = {name: self._heads.which == k for k, (name, _) in enumerate(self._heads.variables)}
        masks = [*(parts := {name: at for name, at in parts.items() if at.any()}).values(), np.ones(self.size, bool)]
        table = pd.DataFrame(
            [[at.sum(), *self._table[:3, at].sum(axis=1)] for at in masks],
            pd.Index([*parts, "total"], name="response"),
            ["points", "mean_deviance", "residual_deviance", "pD"],
        )
        return table.assign(DIC=table["mean_deviance"] + table["pD"])

    def __float__(self) -> float:
        return self.dic

    def __str__(self) -> str:
        lines = [f"DIC {self.dic:.1f} = mean deviance {self.mean_deviance:.1f} + pV {self.penalty:.1f}"]
        if np.isfinite(self.plug_in_dic):
            lines[0] += f" (plug-in: {self.plug_in_dic:.1f}, pD {self.plug_in_penalty:.1f})"
        if (table := self.responses)["pD"].notna().any():
            shown = table.iloc[: 1 if len(table) == 2 else None].rename_axis(None)
            lines += ["With pD at the mean fitted values:", shown.to_string(float_format="{:.1f}".format)]
        return "\n".join(lines + [trick_note(self.tricks)] * bool(self.tricks))


class _Fitted:
    """The rows of an observed term, at the means of their fitted values and of their other parameters.

    `averaged` are the nodes whose posterior means it needs, by the leaf that stands for each mean. Only the `drawn`
    unknowns have draws. The others, such as summed-out states, are read only by other rows of the same statement.
    """

    def __init__(self, term: Term, trick: bool, drawn: frozenset[Leaf]) -> None:
        self._drawn = drawn
        factor, self._term = term.factor, term
        law, family = factor.law, _FAMILIES.get(factor.law.distribution.name)
        assert factor.x
        self.averaged: dict[Leaf, Node] = {}
        self.saturated = self.fitted = self.error = g.literal(np.nan, term.rows.size)
        lower, upper = (end and self._mean(end) for end in (law.lower, law.upper))
        parameters = [p if family and k == family.place else self._mean(p) for k, p in enumerate(law.parameters)]
        if family:
            fitted = self._mean(family.fitted(*law.parameters))
            parameters[family.place] = family.parameter(fitted, *parameters)
            if law.distribution.name == "dcat":
                self.saturated = g.literal(0, term.rows.size)
            elif not (trick or law.lower or law.upper):
                exact = list(law.parameters)
                exact[family.place] = family.parameter(factor.x, *law.parameters)
                self.saturated = self._mean(Value(self._density(exact))).flat(term.rows.size)
                if not law.shape:
                    self.fitted, self.error = self._in_rows(fitted), self._in_rows(factor.x - fitted)
        self.at_means = self._density(parameters, lower, upper)

    def _mean(self, value: Value) -> Value:
        value = value.expanded() if len(value.nodes) > 1 else value  # an unknown picks its rows
        if others := value.node.leaves - self._drawn:
            value = value.mapped(g.Substitution({x: g.literal(masking.inside(x.range), x.size) for x in others}))
        if not value.node.leaves:
            return value
        leaf = Leaf("mean", value.node.size, replace(value.node.range, whole=False), finite=False)
        self.averaged[leaf] = value.node
        return replace(value, node=leaf)

    def _in_rows(self, value: Value) -> Node:
        rows = self._term.factor.rows
        order = np.argsort(rows)
        return g.take(value.flat(rows.size), order[np.searchsorted(rows, self._term.rows, sorter=order)])

    def _density(self, parameters: Sequence[Value], lower: Value | None = None, upper: Value | None = None) -> Node:
        factor = self._term.factor
        law = replace(factor.law, parameters=tuple(parameters), lower=lower, upper=upper)
        made = make_factor(factor.statement, factor.rows, law, factor.x, observed=True, mask=factor.mask)
        return self._in_rows(Value(made.density))


def _has_fitted_values(term: Term) -> bool:
    """Not if it is censored or partly missing, or is certain given its parents."""
    x = term.factor.x
    return x is not None and not x.node.leaves and not term.is_indicator and not term.witness


class Deviances:
    """Gives the DIC of some points, from the draws of one data set at a time."""

    def __init__(self, points: Points) -> None:
        self._points, drawn = points, leaves_of(points.latents)
        with building():
            rows = [(term, at) for term, at in points.members[: len(points.rows)] if _has_fitted_values(term)]
            self._fitted = [(_Fitted(term, term.name in points.tricks, drawn), at) for term, at in rows]
        self._averaged = {leaf: node for own, _ in self._fitted for leaf, node in own.averaged.items()}
        self._scorer = points.scorer(means=self._averaged.values())

    def __call__(
        self, draws: Mapping[str, np.ndarray], count: int, dataset: int = 0, present: np.ndarray | None = None
    ) -> DIC:
        points = self._points
        if count < 2:
            raise ModelError(
                "DIC needs the variance of the deviance, but the fit has one draw", None, "Take more draws."
            )
        totals, pointwise, *means = self._scorer(sources_of(points.latents, draws), count, dataset=dataset)
        at_mean = np.nan
        if not any(latent.discrete for latent in points.latents):
            centres = {name: x.mean(axis=0, keepdims=True, dtype=float) for name, x in draws.items()}
            at_mean = -2 * self._scorer(sources_of(points.latents, centres), 1, dataset=dataset)[0][0]
        table = np.full((len(_COLUMNS), points.size), np.nan)
        table[0] = -2 * pointwise
        ev = Evaluator.on_host(dict(zip(self._averaged, means, strict=True)), dataset)
        for own, at in self._fitted:
            residual = np.maximum(table[0, at] + 2 * ev(own.saturated), 0)
            table[1:, at] = residual, table[0, at] + 2 * ev(own.at_means), ev(own.fitted), np.sign(ev(own.error))
        table[-1] *= np.sqrt(table[1])
        kept = np.arange(points.size) if present is None else np.flatnonzero(present)
        mean, penalty = float(-2 * totals.mean()), float(2 * totals.var(ddof=1))
        observed, heads = fingerprint(np.sort(points.observations(kept, dataset))), points.heads.subset(kept)
        return DIC(mean, penalty, float(mean - at_mean), points.tricks, observed, heads, table[:, kept])


def dic(compiled: Compiled, fit: Fit) -> DIC:
    """From the same likelihood as `add_log_likelihood`."""
    (chains, draws), scored = extent(fit), scoring(compiled, fit)
    if scored.points.tricks:
        warn(trick_note(scored.points.tricks))
    return Deviances(scored.points)(scored.draws, chains * draws)
