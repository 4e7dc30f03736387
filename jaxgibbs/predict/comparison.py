"""Ranks models of the same data by one kind of score, with the uncertainty of each difference from the best."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import special

from jaxgibbs.compiled.draws import require_posterior
from jaxgibbs.errors import ConvergenceWarning, ModelError, warn
from jaxgibbs.optimize.result import Estimate
from jaxgibbs.predict.batches import BatchDIC
from jaxgibbs.predict.cross_validation import FEW_DRAWS, KFold, LogMeans, standard_error
from jaxgibbs.predict.deviance import DIC
from jaxgibbs.predict.evidence import MarginalLikelihood
from jaxgibbs.predict.points import trick_note
from jaxgibbs.predict.scores import FINGERPRINT, HELD_OUT, LOG_LIKELIHOOD, TRICKS
from jaxgibbs.results import convergence
from jaxgibbs.results.fit import Fit, draws_of, group_names

if TYPE_CHECKING:
    import pandas as pd

HIGH_PARETO_K = 0.7  # above it, leave-one-out by importance sampling is unreliable

_AT_ONCE = 2**20  # values


class LeaveOneOut(NamedTuple):
    """For each point, ArviZ's estimate by Pareto-smoothed importance sampling, and its diagnostic."""

    pointwise: np.ndarray
    pareto_k: np.ndarray
    parameters: float  # their effective number


def leave_one_out(fit: Fit) -> LeaveOneOut:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # the callers report the Pareto k
        arviz = importlib.import_module("arviz")
        loo = arviz.loo(fit, pointwise=True)
    pointwise, parameters = (loo.loo_i, loo.p_loo) if arviz.__version__.startswith("0.") else (loo.elpd_i, loo.p)
    return LeaveOneOut(np.ravel(pointwise), np.ravel(loo.pareto_k), float(parameters))


class _Predictive(NamedTuple):
    kind: str
    pointwise: np.ndarray
    groups: np.ndarray
    mcse: float
    reliable: bool


def _predictive(name: str, result: KFold | Fit) -> _Predictive:
    if isinstance(result, KFold):
        return _Predictive("K-fold scores", result.pointwise, result.groups, result.mcse, result.converged)
    draws = next(draws_of(result, group=LOG_LIKELIHOOD))
    if draws.datasets is not None:
        raise ModelError(f"the fit of {name} is of a batch", None, "Compare the fits of one data set.")
    values, converged = draws.values.reshape(-1, draws.values.shape[3]), not convergence.problems(result)
    groups = np.arange(values.shape[1])
    if not result[LOG_LIKELIHOOD].attrs.get(HELD_OUT):
        require_posterior(result, "leave-one-out")
        loo = leave_one_out(result)
        reliable = converged and not (loo.pareto_k > HIGH_PARETO_K).any()
        return _Predictive("leave-one-out scores", loo.pointwise, groups, np.nan, reliable)
    means = LogMeans(groups.size, len(values))
    for first in range(0, len(values), step := max(1, _AT_ONCE // groups.size)):
        means.add(slice(first, first + step), values[first : first + step])
    reliable = converged and bool(means.effective_draws.min() >= FEW_DRAWS)
    return _Predictive("held-out scores", means.values, groups, float(np.sqrt(means.variance)), reliable)


def _require_alike(values: Mapping[str, object], what: str, remedy: str) -> None:
    (first, wanted), *others = values.items()
    for name, value in others:
        if value != wanted:
            raise ModelError(f"{first} and {name} differ in {what}: {wanted} and {value}", None, remedy)


def _check_folds(results: Mapping[str, KFold]) -> None:
    (first, one), *others = results.items()
    for name, other in others:
        if not np.array_equal(one.groups, other.groups):
            raise ModelError(f"{first} and {name} hold out different groups", None, "Give both the same by.")
        if np.unique(np.stack([np.unique(x.folds, return_inverse=True)[1] for x in (one, other)]), axis=1).shape[1] != (
            np.unique(one.folds).size
        ):
            warn(f"{first} and {name} have different folds, which adds noise to their difference. Use the same seed.")


def _by_prediction(results: Mapping[str, KFold | Fit]) -> pd.DataFrame:
    import pandas as pd

    scores = {name: _predictive(name, result) for name, result in results.items()}
    _require_alike({name: own.kind for name, own in scores.items()}, "their kind", "Compare one kind of score.")
    sizes = {name: own.pointwise.size for name, own in scores.items()}
    _require_alike(sizes, "their number of points", "Score the same observations.")
    if folded := {name: own for name, own in results.items() if isinstance(own, KFold)}:
        _check_folds(folded)
    best = max(scores.values(), key=lambda own: own.pointwise.sum()).pointwise
    rows = {
        name: {
            "elpd": own.pointwise.sum(),
            "se": standard_error(own.pointwise, own.groups),
            "elpd_diff": (own.pointwise - best).sum(),
            "se_diff": standard_error(own.pointwise - best, own.groups),
            "mcse": own.mcse,
            "reliable": own.reliable,
        }
        for name, own in scores.items()
    }
    if poor := [name for name, own in scores.items() if not own.reliable]:
        text = f"the scores of {', '.join(map(str, poor))} may be wrong: a fit has not converged, or a few draws carry "
        warn(
            f"{text}the score of some point. Raise draws, and use kfold() where a Pareto k is high.", ConvergenceWarning
        )
    return pd.DataFrame.from_dict(rows, orient="index").sort_values("elpd", ascending=False, kind="stable")


def _by_deviance(results: Mapping[str, DIC]) -> pd.DataFrame:
    import pandas as pd

    if any(own.tricks for own in results.values()):  # whose observations cannot be compared
        _require_alike(
            {name: own.size for name, own in results.items()}, "their number of points", "Fit the same data."
        )
    fields = ("dic", "mean_deviance", "penalty", "fitted_dic", "fitted_penalty", "residual_deviance")
    table = pd.DataFrame([[getattr(own, key) for key in fields] for own in results.values()], list(results), fields)
    table.insert(1, "dic_diff", table["dic"] - table["dic"].min())
    return table.sort_values("dic", kind="stable")


def _by_evidence(results: Mapping[str, MarginalLikelihood]) -> pd.DataFrame:
    import pandas as pd

    logs, errors = np.array([(own.log, own.mcse) for own in results.values()]).T
    doubts = np.hypot(errors, errors[logs.argmax()]) * (np.arange(logs.size) != logs.argmax())
    columns = {"log": logs, "mcse": errors, "log_bayes_factor": logs - logs.max(), "mcse_diff": doubts}
    table = pd.DataFrame(columns | {"probability": special.softmax(logs)}, list(results))
    return table.sort_values("log", ascending=False, kind="stable")


def _tricks(result: KFold | DIC | MarginalLikelihood | Fit) -> str:
    if isinstance(result, KFold | DIC | MarginalLikelihood):
        return ", ".join(result.tricks)
    return str(result[LOG_LIKELIHOOD].attrs.get(TRICKS, ""))


def _fingerprint(result: KFold | DIC | MarginalLikelihood | Fit) -> str:
    if isinstance(result, KFold | DIC | MarginalLikelihood):
        return result.fingerprint
    return str(result[LOG_LIKELIHOOD].attrs.get(FINGERPRINT, ""))


def _require_same_observations(results: Mapping[str, KFold | DIC | MarginalLikelihood | Fit]) -> None:
    """A trick hides its observations in a parameter, and a log-likelihood from elsewhere does not say what they are."""
    first: dict[str, str] = {}  # the first model that has each fingerprint
    for name, own in results.items():
        if (mark := _fingerprint(own)) and not _tricks(own):
            first.setdefault(mark, name)
    if len(names := list(first.values())) > 1:
        remedy = "Score the same responses in the same order, and on one scale: dlnorm, say, and not dnorm of its log. "
        remedy += "A covariate that has a distribution is an observation too."
        raise ModelError(f"{names[0]} and {names[1]} score different observations", None, remedy)


def compare(results: Mapping[str, KFold | DIC | MarginalLikelihood | Fit]) -> pd.DataFrame:
    """A row for each named model, the best first.

    The results are all of `kfold`, of `dic` or of `marginal_likelihood`, or all are fits with a log-likelihood. Those
    are scored by leave-one-out, unless it is of held-out data.
    """
    if not isinstance(results, Mapping) or not results:
        raise ModelError("compare takes a mapping from names to results", None, 'As in compare({"a": a, "b": b}).')
    known = (KFold, DIC, MarginalLikelihood)
    for name, own in results.items():
        if isinstance(own, Estimate):
            remedy = "Compare maxima of the likelihood by their aic, or score other rows: log_likelihood(best, data)."
            raise ModelError(f"{name} is an optimum, and no score", None, remedy)
        if isinstance(own, BatchDIC):
            raise ModelError(f"the DIC of {name} is of a batch", None, "Take one data set's, as in dic[3].")
        if not isinstance(own, known) and LOG_LIKELIHOOD not in group_names(own):
            raise ModelError(f"the fit of {name} has no log-likelihood", None, "Add it with model.log_likelihood(fit).")
    kinds = {name: type(own).__name__ if isinstance(own, known) else "fit" for name, own in results.items()}
    _require_alike(kinds, "their kind", "Compare one kind of score.")
    _require_same_observations(results)
    deviances = {name: own for name, own in results.items() if isinstance(own, DIC)}
    evidence = {name: own for name, own in results.items() if isinstance(own, MarginalLikelihood)}
    table = _by_deviance(deviances) if deviances else _by_evidence(evidence) if evidence else _by_prediction(results)
    if any((tricks := {name: _tricks(own) for name, own in results.items()}).values()):
        warn(trick_note([f"{own} in {name}" for name, own in tricks.items() if own]))
        table["trick"] = [tricks[name] for name in table.index]
    return table.rename_axis("model")
