"""The report's checks of a model against its data: replicates of the responses, and leave-one-out scores."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxgibbs.compiled.draws import extent, sources_of
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.errors import ModelError, ModelWarning
from jaxgibbs.plots import panels
from jaxgibbs.plots.panels import COLOURS, TEXT, Picture, short
from jaxgibbs.predict import comparison
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.points import Points, points_of
from jaxgibbs.predict.predictive import Prediction
from jaxgibbs.predict.scores import LOG_LIKELIHOOD, break_ties
from jaxgibbs.results.fit import Fit, make_fit

EXTREME = 0.025  # a tail probability that the table marks

_REPLICATES, _LEAST_REPLICATES, _VALUES = 1000, 100, 10**7  # the most, unless they would pass that many values
_CURVES, _STEPS, _RESPONSES = 40, 400, 8
_POINTS, _LEAST_DRAWS = 1000, 100  # of leave-one-out: a larger likelihood is sampled


@dataclass(frozen=True)
class Replicates:
    """The observed cells of a response, and their replicates with the axes (draw, cell)."""

    name: str
    observed: np.ndarray
    draws: np.ndarray

    def statistics(self) -> dict[str, tuple[float, float, float, float]]:
        """Each in the data, its central 95% interval in the replicates, and the share of them above the data."""
        features: dict[str, Callable[..., np.ndarray]] = {
            "mean": np.mean,
            "sd": np.std,
            "minimum": np.min,
            "maximum": np.max,
        }
        if (self.observed == 0).any():
            features["share of zeros"] = lambda x, axis: np.mean(x == 0, axis=axis)
        found = {}
        for name, feature in features.items():
            own, others = float(feature(self.observed, axis=-1)), feature(self.draws, axis=-1)
            tied = np.isclose(others, own, 1e-12, 0)
            if not tied.all():
                lower, upper = np.quantile(others, [0.025, 0.975], method="nearest")
                found[name] = own, float(lower), float(upper), float(np.mean(np.where(tied, 0.5, others > own)))
        return found


def replicates(compiled: Compiled, fit: Fit) -> list[Replicates]:
    """Of the responses that are plainly observed. Censored values are not a sample of their replicates."""
    fitted, points = FittedModel(compiled), points_of(compiled)
    left_out = {*points.censored, *points.tricks, *fitted.indicators}
    names = [name for name in fitted.responses if name in fitted.data and name not in left_out][:_RESPONSES]
    if not names:
        raise ModelError("every response is censored, or stands for a likelihood by the zeros or ones trick")
    cells = sum(fitted.arrays[name].size for name in names)
    wanted = np.clip(_VALUES // cells, _LEAST_REPLICATES, _REPLICATES)
    some = fit.isel(draw=slice(0, None, math.ceil(math.prod(extent(fit)) / wanted)))
    with warnings.catch_warnings(action="ignore", category=ModelWarning):  # invalid replicates are refused below
        draws = Prediction(fitted, compiled, some, None, names, None).draws(some, 1)
    found = []
    for name in names:
        seen = fitted.observed[name] & fitted.arrays[name].ever_given
        values = draws[name].reshape(-1, seen.size)[:, seen].astype(float)
        if not np.isfinite(values).all():
            raise ModelError(f"some replicates of {name} are not finite")
        found.append(Replicates(name, fitted.data[name].ravel()[seen], values))
    return found


def figure(responses: Sequence[Replicates]) -> Picture:
    """Distribution functions, which need no bandwidth and suit counts too."""
    picture, axes = panels.wrapped(len(responses), 3.2, 2.4)
    for ax, own in zip(axes, responses, strict=True):
        some = own.draws[:: math.ceil(len(own.draws) / _CURVES)]
        shares = np.linspace(0, 1, min(own.observed.size, _STEPS) + 1)
        curves = np.quantile(np.vstack([some, own.observed]), shares, axis=1, method="inverted_cdf")
        ax.plot(curves[:, :-1], shares, drawstyle="steps-post", color=COLOURS[1], linewidth=0.6, alpha=0.35)
        ax.plot(curves[:, -1], shares, drawstyle="steps-post", color=COLOURS[0], linewidth=1.8)
        lower = min(own.observed.min(), np.quantile(curves[0], 0.25))
        upper = max(own.observed.max(), np.quantile(curves[-1], 0.75))
        margin = 0.05 * (upper - lower) or 0.5
        ax.set_xlim(lower - margin, upper + margin)
        ax.set_title(short(own.name), fontsize=10, **TEXT)
    axes[0].set_ylabel("share at or below", fontsize=9)
    panels.legend(picture, ["data", "replicates"])
    return picture


def leave_one_out(compiled: Compiled, fit: Fit) -> tuple[Points, np.ndarray, comparison.LeaveOneOut]:
    """The points, the places of those that were scored, and their scores."""
    points, lead = points_of(compiled, fit), extent(fit)
    if points.size < 2:
        raise ModelError("the likelihood has only one independent point")
    if math.prod(lead) < _LEAST_DRAWS or lead[1] < 4:
        raise ModelError("the fit has too few draws")
    at = np.sort(np.random.default_rng(1).permutation(points.size)[:_POINTS])
    (values,) = points.scorer(at)(sources_of(points.latents, points.read(fit)), math.prod(lead))
    if not np.isfinite(values).all():
        raise ModelError("some draws give the data no finite log-likelihood")
    break_ties(values)
    # ArviZ takes the chains' efficiency from the posterior, for which the deviance stands here.
    arrays = {
        "posterior/total": values.sum(axis=1).reshape(lead),
        f"{LOG_LIKELIHOOD}/points": values.reshape(*lead, -1),
    }
    return points, at, comparison.leave_one_out(make_fit(arrays, {}))
