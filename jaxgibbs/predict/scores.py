"""The pointwise log-likelihood and log prior, which ArviZ reads for leave-one-out and for sensitivity checks."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgibbs.analysis.censoring import integrate_censored
from jaxgibbs.analysis.terms import Term, terms_of
from jaxgibbs.backend.machine import free_memory, size_text
from jaxgibbs.compiled.draws import extent, read_draws, sources_of, with_groups
from jaxgibbs.compiled.fixing import fixed_in
from jaxgibbs.compiled.matching import as_it_was_fitted
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler.labels import Labels
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.plates import Axis
from jaxgibbs.errors import ModelError, warn
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.optimize.problem import work_of
from jaxgibbs.predict.cases import Choice, check_choice
from jaxgibbs.predict.held_out import HeldOut
from jaxgibbs.predict.points import Points, fingerprint, points_of, trick_note
from jaxgibbs.results.fit import Fit, draws_of, make_fit
from jaxgibbs.results.observed import aligned, on_cells, predicted_names

if TYPE_CHECKING:
    import xarray as xr

LOG_LIKELIHOOD, LOG_PRIOR = "log_likelihood", "log_prior"
HELD_OUT, TRICKS, FINGERPRINT = "held_out", "tricks", "fingerprint"  # attributes of the log-likelihood

_SHORTEST_TAIL = 5  # draws that ArviZ fits a tail to
_TIE_BREAK = 1e-12
_ON_HOST = 2**20  # numbers that NumPy computes at once


def needed_names(compiled: Compiled, draws: int = 0) -> list[str]:
    """The variables that a fit must hold for its log-likelihood.

    Refuses a model that cannot be scored, and a number of draws, over all chains, whose scores memory cannot hold.
    """
    points = points_of(compiled)
    require_room(points.size, draws, sum(array.size for array in points.arrays))
    return [array.name for array in points.arrays]


def require_room(points: int, draws: int, others: int = 0) -> None:
    if (size := 8 * draws * (points + others)) > (free := free_memory()):
        problem = f"the log-likelihood of {points:,} points in {draws:,} draws takes {size_text(size)}"
        remedy = "Take fewer draws, or sample without it and then score some: "
        remedy += "model.log_likelihood(fit.isel(draw=slice(0, None, 10))). model.dic(fit) needs no such memory."
        raise ModelError(f"{problem}, but only {size_text(free)} of memory is free", None, remedy)


class Scoring(NamedTuple):
    """Points, the draws that they read, the labels of their axes, and whether the fit has not seen them."""

    points: Points
    draws: Mapping[str, np.ndarray]
    labels: Mapping[Axis, Labels]
    held_out: bool


def scoring(compiled: Compiled, fit: Fit, data: Any = None, cases: Choice = None) -> Scoring:
    check_choice(cases)
    source = as_it_was_fitted(compiled, fit)
    if source is compiled and data is None and cases != "new":
        points = points_of(compiled, fit)
        return Scoring(points, points.read(fit), compiled.labels, False)
    with building():
        held_out = HeldOut(compiled, source, data, cases)
        points = Points(held_out.joint, held_out.copies, fixed_in(source, fit))
    names = dict.fromkeys(latent.name for latent in points.latents)
    return Scoring(points, held_out.draws(fit, names, points.censored), held_out.labels, True)


def add_log_likelihood(compiled: Compiled, fit: Fit, data: Any = None, cases: Choice = None) -> Fit:
    """The fit with a `log_likelihood` group, and with `log_prior` if it has the draws for that.

    The group has one variable, so ArviZ needs no `var_name`. `data` and `cases` are as in `predict`.
    """
    lead, (points, draws, labels, held_out) = extent(fit), scoring(compiled, fit, data, cases)
    (values,) = points.of_all(sources_of(points.latents, draws), lead[0] * lead[1])
    break_ties(values)
    groups = {LOG_LIKELIHOOD: _laid_out(points, values.reshape(*lead, -1), labels)}
    held = {own.name: own.shape for own in draws_of(fit, group="posterior")}
    if not held_out and points.priors and all(held.get(a.name) == a.shape for a in _read_by_priors(compiled, points)):
        groups[LOG_PRIOR] = _log_prior(compiled, points, fit)
    groups[LOG_LIKELIHOOD].attrs = score_attributes(points.tricks, held_out) | {
        FINGERPRINT: fingerprint(points.observations())
    }
    return with_groups(fit, make_fit({}, {}, others=groups))


def score_attributes(tricks: tuple[str, ...], held_out: bool) -> dict[str, str | int]:
    """What a comparison must know of a log-likelihood. It also warns of tricks, as ArviZ's comparisons cannot."""
    if tricks:
        warn(trick_note(tricks))
    return {HELD_OUT: int(held_out)} | ({TRICKS: ", ".join(tricks)} if tricks else {})


def _on_axis(name: str, values: np.ndarray, labels: list[str]) -> xr.Dataset:
    import xarray as xr

    group = make_fit({f"points/{name}": values}, {}, labels={(name, 0): labels})["points"]
    return xr.Dataset(dict(group.data_vars))


def _in_cells(array: Array, cells: np.ndarray, values: np.ndarray, labels: Mapping[Axis, Labels]) -> xr.Dataset:
    kept = np.zeros(array.extents, bool)
    kept.flat[cells] = True
    return on_cells(array.name, values, kept, labels)


def _laid_out(points: Points, values: np.ndarray, labels: Mapping[Axis, Labels]) -> xr.Dataset:
    """With several responses, each is also a coordinate of the group.

    ArviZ's leave-one-out needs a single variable, and its LOO-PIT looks up each response by name, which finds those.
    """
    parts, names = [], [name for name, _ in points.heads.variables]
    for name, array in points.cellwise.items():
        first, last = np.searchsorted(points.heads.which, [names.index(name), names.index(name) + 1])
        parts.append(_in_cells(array, points.heads.cells[first:last], values[..., first:last], labels))
    if len(names) == 1 and parts:
        return parts[0]
    group = _on_axis(points.name, values, points.labels)
    for part in parts:
        group = group.assign_coords({key: x for key, x in part.data_vars.items() if key not in group})
    return group


def add_log_prior(compiled: Compiled, fit: Fit) -> Fit:
    """The fit with a `log_prior` group, which has the log density of each unknown given its parents."""
    extent(fit)
    source = as_it_was_fitted(compiled, fit)
    return with_groups(fit, make_fit({}, {}, others={LOG_PRIOR: _log_prior(source, points_of(source, fit), fit)}))


def _read_by_priors(compiled: Compiled, points: Points) -> list[Array]:
    leaves = frozenset().union(*(term.node.leaves for term in points.priors))
    return list(dict.fromkeys(latent.statement.array for latent in compiled.joint.latents if latent.leaf in leaves))


def _log_prior(compiled: Compiled, points: Points, fit: Fit) -> xr.Dataset:
    """NumPy computes it, which is quicker than to compile what is mostly a few numbers a draw."""
    import xarray as xr

    lead, draws = extent(fit), read_draws(fit, _read_by_priors(compiled, points), "the log prior")
    count, by_name = lead[0] * lead[1], dict[str, list[Term]]()
    for term in points.priors:
        by_name.setdefault(term.name, []).append(term)
    variables: dict[Hashable, xr.DataArray] = {}
    for name, terms in by_name.items():
        cells, nodes = np.concatenate([term.cells[0] for term in terms]), [term.node for term in terms]
        latents = [p for p in compiled.joint.latents if any(p.leaf in node.leaves for node in nodes)]
        flat, order = np.empty((count, cells.size)), np.argsort(cells)
        for first in range(0, count, step := max(1, _ON_HOST // (work_of(nodes) + cells.size))):
            at = slice(first, min(first + step, count))
            ev = Evaluator.on_host({p.leaf: draws[p.name][at][:, p.cells].astype(float) for p in latents})
            flat[at] = np.hstack([np.broadcast_to(ev(x), (at.stop - first, x.size)) for x in nodes])[:, order]
        array, values = terms[0].factor.statement.array, flat.reshape(*lead, -1)
        if all(term.factor.statement.width == 1 for term in terms) and array.shape:
            variables |= _in_cells(array, cells, values, compiled.labels).data_vars
        elif cells.size == 1:
            variables |= _on_axis(name, values[..., 0], []).data_vars
        else:
            labels = [term.factor.statement.label(int(row)) for term in terms for row in term.rows]
            variables |= _on_axis(name, values, [labels[k] for k in order]).data_vars
    return xr.Dataset({key: x.drop_vars(["chain", "draw"], errors="ignore") for key, x in variables.items()})


def break_ties(values: np.ndarray) -> None:
    """Spreads out, in place, the draws of each point whose lowest value recurs, as that of a row of no trials does.

    Importance sampling fits a tail to a point's lowest values, and ArviZ raises an error if they are all equal.
    """
    count = len(values)
    for first in range(0, values.shape[1], step := max(1, 2**20 // count)):
        block = values[:, first : first + step]
        lowest = block.min(axis=0)
        tied = np.flatnonzero(np.isfinite(lowest) & ((block == lowest).sum(axis=0) >= _SHORTEST_TAIL))
        block[:, tied] -= np.outer(np.arange(count) / count, _TIE_BREAK * np.maximum(np.abs(lowest[tied]), 1))


def align_predictive(compiled: Compiled, fit: Fit) -> Fit:
    """The fit with `posterior_predictive` and `observed_data` cut down to the cells that are observed or censored."""
    joint = compiled.joint
    evidence = {s.array.name: np.zeros(s.array.size, bool) for s in joint.relations.leaves}
    for statement in joint.relations.leaves:
        evidence[statement.array.name][statement.cells] = statement.array.ever_given[statement.cells]
    if not all(evidence[name].all() for name in predicted_names(fit) if name in evidence):
        with building():
            for term in integrate_censored(joint, terms_of(joint, vectors="whole"), partly=True):
                if term.observed and term.factor.statement.width == 1:
                    evidence[term.name][term.cells] = True
    return aligned(fit, compiled.relations, evidence)
