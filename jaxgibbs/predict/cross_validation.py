"""Scores each fold under the fit that lacks it.

A point's predictive density is the mean of its likelihood over the draws. An effect that only held-out cases inform is
drawn from its distribution in each draw, which integrates it out, and again and again while that mean is imprecise.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.compiled.draws import DrawMap, sources_of
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.roles import Role
from jaxgibbs.graph import algebra as g
from jaxgibbs.predict.folds import Folds
from jaxgibbs.predict.forward import drawing
from jaxgibbs.predict.points import Heads, fingerprint, trick_note
from jaxgibbs.predict.rewriting import Lineage
from jaxgibbs.results.fit import Fit, draws_of

if TYPE_CHECKING:
    import pandas as pd

FEW_DRAWS = 25  # effective ones, below which the error of a point's score is itself unsure

_BLOCKS = 32  # runs of consecutive draws, whose spread gives the Monte Carlo error
_ENOUGH_DRAWS = 1000  # effective ones, at which effects are not drawn again
_MOST_ROUNDS, _MOST_WORK = 100, 2e9  # of drawing them again: for each fold, and in numbers for all
_ONE_PROGRAM = 5e8  # numbers, up to which it is quicker to score all points in each fold than to compile for each
_SMALL = 100  # cells of an unknown that is monitored only to judge convergence

Draws = Mapping[str, np.ndarray]  # whole variables, with the axes (draw, cell)


class LogMeans:
    """For each point, the log of the mean of exp(value) over draws that come a few at a time."""

    def __init__(self, points: int, count: int) -> None:
        self._block = np.arange(count) * min(_BLOCKS, count) // count
        self._top, self._squares = np.full(points, -np.inf), np.zeros(points)
        self._sums, self._counts = np.zeros((self._block[-1] + 1, points)), np.zeros((self._block[-1] + 1, 1))

    def add(self, at: slice, values: np.ndarray) -> None:
        highest = values.max(axis=0)
        if (up := np.flatnonzero(highest > self._top)).size:
            shrink = np.exp(self._top[up] - highest[up])
            self._sums[:, up] *= shrink
            self._squares[up] *= shrink**2
            self._top[up] = highest[up]
        weights = values - np.where(self._top > -np.inf, self._top, 0)
        np.exp(weights, out=weights)
        self._squares += np.einsum("ij,ij->j", weights, weights)
        for block, rows in g.groups(self._block[at]).items():
            self._sums[block] += weights[rows[0] : rows[-1] + 1].sum(axis=0)
            self._counts[block] += rows.size

    @property
    def values(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return self._top + np.log(self._sums.sum(axis=0) / self._counts.sum())

    @property
    def effective_draws(self) -> np.ndarray:
        """As in importance sampling. It is small where a few draws make up the mean."""
        return np.nan_to_num(self._sums.sum(axis=0) ** 2 / np.maximum(self._squares, 1e-300))

    @property
    def variance(self) -> float:
        """Of the Monte Carlo error in the total of the values."""
        with np.errstate(invalid="ignore"):
            ratios = (self._sums / self._counts) / (self._sums.sum(axis=0) / self._counts.sum())
        return float(ratios.sum(axis=1).var(ddof=1) / len(ratios)) if len(ratios) > 1 else np.nan


def standard_error(values: np.ndarray, groups: np.ndarray) -> float:
    """Of a total, as the groups are a sample."""
    totals = np.bincount(groups, values)
    with np.errstate(invalid="ignore"):
        return float(np.sqrt(totals.size * totals.var(ddof=1))) if totals.size > 1 else np.nan


@dataclass(frozen=True, eq=False)
class KFold:
    """The log predictive density of each point under the fit that lacks its fold. Higher is better.

    `folds` and `groups` have the fold and the number of the group of each, and `mcse` is the Monte Carlo error of the
    total. `problems` says why the scores may be wrong, and is empty if the folds converged.
    """

    pointwise: np.ndarray = field(repr=False)
    folds: np.ndarray = field(repr=False)
    groups: np.ndarray = field(repr=False)
    mcse: float
    problems: tuple[str, ...]
    tricks: tuple[str, ...]
    fingerprint: str = field(repr=False)  # of the observations
    _heads: Heads = field(repr=False)

    @property
    def elpd(self) -> float:
        """The expected log predictive density of data like these."""
        return float(self.pointwise.sum())

    @property
    def se(self) -> float:
        return standard_error(self.pointwise, self.groups)

    @property
    def converged(self) -> bool:
        return not self.problems

    def table(self) -> pd.DataFrame:
        """A row for each score, named by its first cell."""
        import pandas as pd

        return pd.DataFrame({"fold": self.folds, "elpd": self.pointwise}, pd.Index(self._heads.labels, name="node"))

    def __repr__(self) -> str:
        text = f"elpd {self.elpd:.1f} (standard error {self.se:.1f}, Monte Carlo error {self.mcse:.2f})"
        lines = [f"{text} of {self.pointwise.size:,} points in {np.unique(self.folds).size:,} folds"]
        lines += ["The scores may be wrong:"] * bool(self.problems) + [f"- {problem}" for problem in self.problems]
        return "\n".join(lines + [trick_note(self.tricks)] * bool(self.tricks))


def monitored(compiled: Compiled, folds: Folds, batched: Mapping[str, np.ndarray]) -> list[str]:
    """The unknowns that the points read, those above them, and the small ones."""
    latents = compiled.joint.latents
    above = Lineage(compiled.program.model, shapes=False).ancestors(latent.name for latent in folds.points.latents)
    small = (p.name for p in latents if p.statement.array.size <= _SMALL and p.name not in batched)
    names = [*(name for name in (*(p.name for p in latents), *batched) if name in above), *small]
    return list(dict.fromkeys(names)) or ["deviance"]


class _Effects:
    """Draws afresh the unknowns that some points read, where a fold's fit has no data below them."""

    def __init__(self, model: Compiled, batch: Mapping[str, np.ndarray], names: list[str]) -> None:
        self._names, self._programs = names, dict[Compiled, tuple[DrawMap, list[Latent]]]()
        groups = split_batch(model, batch).groups
        self._places = {number: (group, k) for group in groups for k, number in enumerate(group.numbers.tolist())}

    def of_fold(self, fold: int, draws: Draws, count: int) -> Callable[[int], Draws] | None:
        """A function of a seed, or None if the fold has no such unknown."""
        group, k = self._places[fold]
        simulated = [own.having(Role.FORWARD) for own in group.joint.groups if own.site.leaf.name in self._names]
        if not any(rows[k % len(rows)].any() for rows in simulated):
            return None
        if group not in self._programs:
            with building():
                nodes = [group.joint.value(group.joint.arrays[name]) for name in self._names]
            read = [p for p in group.joint.latents if any(p.leaf in node.leaves for node in nodes)]
            self._programs[group] = drawing(nodes), read
        program, latents = self._programs[group]
        sources = sources_of(latents, draws)
        return lambda seed: dict(zip(self._names, program(sources, count, seed, k), strict=True))


def score_folds(
    folds: Folds,
    model: Compiled,
    batch: Mapping[str, np.ndarray],
    fit: Fit,
    joint: bool,
    seed: int,
    problems: list[str],
) -> KFold:
    """`fit` is of `model` on the `batch`. With `joint`, each group has one score, of all its points together."""
    points, variables = folds.points, {draws.name: draws.values for draws in draws_of(fit)}
    count, size = fit["posterior"].sizes["chain"] * fit["posterior"].sizes["draw"], folds.names.size
    unit = folds.group if joint else np.arange(folds.at.size)
    firsts = np.unique(unit, return_index=True)[1]
    pointwise, effective, variance = np.empty(firsts.size), np.empty(firsts.size), 0.0
    apart = points.work * count * size > _ONE_PROGRAM
    effects = functools.cache(lambda: _Effects(model, batch, [array.name for array in points.arrays]))
    work = points.work / (size if apart else 1) + 10 * sum(array.size for array in points.arrays)
    rounds = int(np.clip(_MOST_WORK / (work * count * size), 1, _MOST_ROUNDS))
    for fold, own in g.groups(folds.fold).items():
        draws = {name: x[:, :, fold].reshape(count, -1) for name, x in variables.items()}
        at, (units, place) = folds.at[own], np.unique(unit[own], return_inverse=True)
        scorer, means = points.scorer(at) if apart else points.of_all, LogMeans(units.size, count)
        totals = sparse.csr_array((np.ones(own.size), (np.arange(own.size), place))) if joint else None
        fresh = None
        for round_ in range(rounds + 1):
            current = fresh((seed * size + fold) * (_MOST_ROUNDS + 1) + round_) if fresh else draws
            for block, (values,) in scorer.blocks(sources_of(points.latents, current), count):
                values = values if apart else values[:, at]
                means.add(block, values if totals is None else values @ totals)
            if means.effective_draws.min() >= min(_ENOUGH_DRAWS, count / 4):
                break
            if not (fresh := fresh or effects().of_fold(fold, draws, count)):
                break
        pointwise[units], effective[units], variance = means.values, means.effective_draws, variance + means.variance
    heads = folds.heads.subset(firsts)
    if (poor := np.flatnonzero(effective < FEW_DRAWS)).size:
        worst = ", ".join(heads.label(k) for k in poor[np.argsort(effective[poor])[:3]])
        problems = [
            *problems,
            f"{poor.size:,} of the scores had fewer than {FEW_DRAWS} effective draws, which tends to make a score too "
            f"low. The worst are at {worst}. Raise draws, or look for outliers and for effects with vague priors.",
        ]
    groups = np.arange(firsts.size) if joint else folds.group
    named, observed = folds.names[folds.fold[firsts]], fingerprint(points.observations(folds.at))
    return KFold(pointwise, named, groups, float(np.sqrt(variance)), tuple(problems), points.tricks, observed, heads)
