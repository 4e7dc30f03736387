"""Whether a fit can be trusted, in plain words."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.errors import ConvergenceWarning, warn
from jaxgibbs.results.collapse import collapsing_spreads, has_collapsed
from jaxgibbs.results.fit import SUMMARY, Draws, Fit, draws_of, group_names, statistics_of
from jaxgibbs.results.frozen import STATES, frozen_cells, still_cells
from jaxgibbs.results.mixing import Screen, rank_diagnostics, screen
from jaxgibbs.results.nodes import NAMED, Nodes

RHAT = 1.01
RHAT_AMONG_MANY = 1.02  # the largest of thousands of R-hats passes 1.01 by chance
MANY_NODES = 100
ESS = 400
DRIFT = 6.0  # standard errors

_FROZEN = "frozen"  # the attribute that names the unknowns which should have moved and did not
_COLLAPSED = "collapsed"  # the one that names the spreads whose posterior goes on below their draws
_SUPERCHAINS = 4
_SCREENED = 2**20  # values screened at once
_CONFIRMED = 2**18  # values that get the exact diagnostics, the most suspect cells first


def check(fit: Fit, improper: Sequence[str] = ()) -> None:
    """Issue one ConvergenceWarning if the fit has any problems. `improper` names the unknowns with such a prior."""
    if found := problems(fit):
        if improper:
            found.append(
                f"The prior of {', '.join(improper)} is improper, so the posterior may be too, and then no number of "
                "draws helps. Use a proper prior."
            )
        text = "\n".join(["the draws may not represent the posterior.", *(f"- {problem}" for problem in found)])
        warn(text, ConvergenceWarning)


def problems(fit: Fit) -> list[str]:
    """What is wrong with a fit, each with its worst nodes and a remedy. Empty if nothing is found."""
    groups = group_names(fit)
    noted = [
        words(fit.attrs[key]) for key, words in ((_FROZEN, _never_moved), (_COLLAPSED, _cut_off)) if key in fit.attrs
    ]
    if SUMMARY in groups:
        return noted + _summarised(fit)
    variables = [draws for draws in draws_of(fit) if draws.values.size] if "posterior" in groups else []
    found = noted + (_mixing(Nodes(variables)) if variables else [])
    if "sample_stats" in groups and "diverging" in fit["sample_stats"].data_vars:
        diverging = next(draws_of(fit, "diverging", "sample_stats"))
        counts = (diverging.values > 0).any(axis=3).sum(axis=(0, 1))
        found += _divergences(counts, diverging.values[:, :, 0, 0].size, diverging.datasets)
    return found


def note_frozen(fit: Fit, groups: Iterable[tuple[FactorGraph, np.ndarray, Mapping[Latent, np.ndarray]]]) -> None:
    """Records in a new fit the monitored unknowns that should have moved and did not, for `problems` to report.

    Likewise the spreads whose draws stop short of their posterior's mass near 0.
    Each group is a model, the positions of its data sets in the fit, and the chains' last values of its latents, with
    the axes (data set, chain, cell). Those are read only for what the fit has no draws of.
    """
    chains, length, summarised = fit.attrs["chains"], fit.attrs["draws"], SUMMARY in group_names(fit)
    if length < 4:
        return
    nodes = Nodes.of(fit)
    held = {draws.name: (draws.values, start) for draws, start in zip(nodes.variables, nodes.starts, strict=False)}
    shapes = {draws.name: draws.shape for draws in nodes.variables}  # only whole variables are judged
    bad = np.zeros((nodes.variables[0].values.shape[2], nodes.starts[-1]), bool)
    collapsed = np.zeros_like(bad)
    for joint, numbers, last in groups:
        for spread in () if summarised else collapsing_spreads(joint):
            if shapes.get(spread.name) == spread.statement.array.shape:
                (values, start), cell = held[spread.name], spread.cells[0]
                own = values[:, :, numbers if len(numbers) < len(bad) else slice(None), cell]  # no copy of them all
                ends = own.min((0, 1)).astype(float), own.max((0, 1)).astype(float)
                collapsed[numbers, start + cell] = has_collapsed(joint, spread, *ends)
        states = {} if summarised else {p: x.swapaxes(0, 1)[:STATES].astype(float) for p, x in last.items()}
        still = {}
        for latent in (latent for latent in joint.latents if shapes.get(latent.name) == latent.statement.array.shape):
            values, at = held[latent.name][0], (numbers[:, None], latent.cells)
            if summarised:  # the medians stand in for a draw
                statistics = dict(zip(fit[SUMMARY]["statistic"].values, values[0], strict=True))
                still[latent], states[latent] = statistics["sd"][at] == 0, statistics["median"][at][None].astype(float)
            else:
                still[latent] = still_cells(values, numbers, latent.cells)
                states[latent] = values[:STATES, -1][(..., *at)].astype(float)
        if not any(mask.any() for mask in still.values()):
            continue
        for latent, mask in frozen_cells(joint, still, states, chains * length).items():
            if mask.any():
                bad[np.ix_(numbers, held[latent.name][1] + latent.cells)] = mask
    for key, found in ((_FROZEN, bad), (_COLLAPSED, collapsed)):
        if found.any():
            fit.attrs[key] = nodes.describe(found, found, lambda *_: "")


def note_unmonitored(fit: Fit, variables: Sequence[Draws]) -> None:
    """Adds unknowns that never moved and of which the fit has no draws. Each has one draw, which marks its cells."""
    found = np.concatenate([marks.values[0, 0] for marks in variables], axis=1)
    named = Nodes(variables).describe(found, found, lambda *_: " (not monitored)")
    fit.attrs[_FROZEN] = f"{fit.attrs[_FROZEN]}, {named}" if _FROZEN in fit.attrs else named


def _cut_off(nodes: str) -> str:
    return (
        f"The posterior of {nodes} has mass nearer to 0 than random effects can be computed, and the draws miss it. "
        "Use a prior that does not pile up at 0, such as a uniform or half-t one for a standard deviation."
    )


def _never_moved(nodes: str) -> str:
    return (
        f"The chains never moved from one value of {nodes}, although the posterior has others. If a constraint ties "
        "unknowns together, compute one from the others, or write a fixed total with dsum. Otherwise try other inits."
    )


def _summarised(fit: Fit) -> list[str]:
    """The problems that the statistics of a summary-only fit show."""
    nodes, names = Nodes.of(fit), fit[SUMMARY]["statistic"].values.tolist()
    mean, median, rhat, ess = (
        np.concatenate([own.values[0, names.index(name)] for own in nodes.variables], axis=1)
        for name in ("mean", "median", "r_hat", "ess_bulk")
    )
    found = _undefined(nodes, ~np.isfinite(mean) & ~np.isnan(median))
    length, chains = fit.attrs["draws"], fit.attrs["chains"]
    if length < 4:
        return [*found, _too_short(length)]
    limit = RHAT if np.count_nonzero(~np.isnan(rhat)) <= MANY_NODES else RHAT_AMONG_MANY
    found += _disagreement(nodes, rhat, limit, "R-hat") + _imprecision(nodes, ess)
    if "sample_stats_summary" in group_names(fit):
        for own in statistics_of(fit, None, "sample_stats_summary"):
            if own.name == "diverging":
                counts = np.round(np.nan_to_num(own.values[0, names.index("mean"), :, 0]) * chains * length)
                found += _divergences(counts.astype(int), chains * length, own.datasets)
    return found


def _mixing(nodes: Nodes) -> list[str]:
    chains, length = nodes.variables[0].values.shape[:2]
    # Split R-hat needs each chain to mix by itself, which many short chains are not meant to do.
    nested = chains >= 4 * _SUPERCHAINS and length <= 500
    rough = _screen(nodes, _SUPERCHAINS if nested else 0)
    limit = RHAT if rough.varies.sum() <= MANY_NODES else RHAT_AMONG_MANY
    rhat, ess = (rough.rhat, rough.ess) if nested else _confirm(nodes, rough, limit)
    found = _undefined(nodes, rough.broken)
    if length < 4 and not nested and (rough.varies.any() or chains * length == 1):
        return [*found, _too_short(length)]
    found += _disagreement(nodes, rhat, limit, "nested R-hat" if nested else "R-hat")
    if (bad := rough.drift > DRIFT).any():
        found.append(f"The chains still drift for {nodes.describe(bad, rough.drift, lambda *_: '')}. Raise warmup.")
    return found + _imprecision(nodes, ess)


def _too_short(length: int) -> str:
    return f"Convergence cannot be judged from chains of length {length}. Raise draws."


def _undefined(nodes: Nodes, broken: np.ndarray) -> list[str]:
    if not broken.any():
        return []
    return [
        f"Some draws are infinite or undefined for {nodes.describe(broken, broken, lambda *_: '')}. "
        "Look for an overflow, a division by 0 or a prior that is too vague."
    ]


def _disagreement(nodes: Nodes, rhat: np.ndarray, limit: float, name: str) -> list[str]:
    if not (bad := rhat > limit).any():
        return []
    worst = nodes.describe(bad, rhat, lambda *at: f" ({rhat[at]:.3f})" if rhat[at] < 1e6 else " (stuck)")
    return [
        f"The chains disagree: {name} is above {limit} for {worst}. Raise warmup and draws. "
        "If that does not help, look for several modes or for parameters that the data cannot tell apart."
    ]


def _imprecision(nodes: Nodes, ess: np.ndarray) -> list[str]:
    if not (bad := ess < ESS).any():
        return []
    worst = nodes.describe(bad, -ess, lambda *at: f" ({int(ess[at])})")
    return [
        f"The estimates are imprecise: the effective sample size (ESS) is below {ESS} for {worst}. "
        "Raise draws, centre the covariates, or tighten very vague priors."
    ]


def _screen(nodes: Nodes, superchains: int) -> Screen:
    parts = []
    for draws in nodes.variables:
        chains, length, sets, cells = draws.values.shape
        flat = draws.values.reshape(chains, length, sets * cells)
        step = max(256, _SCREENED // (chains * length))
        blocks = [screen(flat[:, :, i : i + step], superchains) for i in range(0, sets * cells, step)]
        parts.append([np.concatenate(field).reshape(sets, cells) for field in zip(*blocks, strict=True)])
    rough = Screen(*(np.concatenate(field, axis=1) for field in zip(*parts, strict=True)))
    rough.rhat[~rough.varies], rough.ess[~rough.varies], rough.drift[~rough.varies] = 1, np.inf, 0
    return rough


def _confirm(nodes: Nodes, rough: Screen, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and ESS as `summary` gives them, for the cells that come anywhere near a limit. NaN for the rest."""
    chains, length = nodes.variables[0].values.shape[:2]
    rhat, ess = np.full(rough.rhat.shape, np.nan), np.full(rough.rhat.shape, np.nan)
    if length < 4:
        return rhat, ess
    suspicion = np.maximum((rough.rhat - 1) / (0.3 * (limit - 1)), 3 * ESS / rough.ess)
    budget = max(2 * NAMED, _CONFIRMED // (chains * length))
    chosen = np.zeros(suspicion.shape, bool)
    chosen.flat[np.argsort(-suspicion, axis=None, kind="stable")[:budget]] = True
    # Every data set has its say, and so have the nodes that a sentence would name before thousands of labels.
    chosen[np.arange(len(chosen)), suspicion.argmax(axis=1)] = True
    for row, node in nodes.foremost(suspicion > 1, suspicion, budget // 2):
        chosen[row, node] = True
    rows, columns = np.nonzero(chosen & (suspicion > 1))
    for start in range(0, len(rows), budget):
        at = rows[start : start + budget], columns[start : start + budget]
        values = np.stack([nodes.values(row, node) for row, node in zip(*at, strict=True)], dtype=np.float64)
        rhat[at], ess[at] = rank_diagnostics(np.moveaxis(values, 0, 2))
    return rhat, ess


def _divergences(counts: np.ndarray, draws: int, datasets: np.ndarray | None) -> list[str]:
    if not counts.any():
        return []
    where = f"{counts[0]} of {draws} draws"
    if datasets is not None:
        worst = [row for row in np.argsort(-counts, kind="stable")[:NAMED] if counts[row]]
        named = ", ".join(f"{counts[row]} draws in data set {datasets[row]}" for row in worst)
        where = f"{np.count_nonzero(counts)} of {len(counts)} data sets ({named})"
    return [
        f"The gradient sampler diverged in {where}, so it may miss a narrow part of the posterior. "
        "Raise warmup, or tighten the priors on scales."
    ]
