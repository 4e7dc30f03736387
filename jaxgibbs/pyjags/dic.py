"""The deviance information criterion, with Plummer's penalties."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jaxgibbs.pyjags.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class DiffDIC:
    """The difference between two models' penalized deviances, for each observed node."""

    delta: np.ndarray | float

    def __repr__(self) -> str:
        error = np.std(self.delta) * np.size(self.delta) ** 0.5
        return f"Difference: {np.sum(self.delta)}\nSample standard error: {error}"


@dataclass(frozen=True, eq=False, repr=False)
class DIC:
    """Each observed node's mean deviance, and its penalty of the type `pD` or `popt`."""

    deviance: np.ndarray
    penalty: np.ndarray
    type: str

    def construct_report(self, digits: int = 2) -> str:
        fit, penalty = np.sum(self.deviance), np.sum(self.penalty)
        rows = {"Mean deviance": fit, "penalty": penalty, "Penalized deviance": fit + penalty}
        return "\n".join(f"{label}: {value:.{digits}f}" for label, value in rows.items())

    def __repr__(self) -> str:
        return self.construct_report()

    def __sub__(self, other: DIC) -> DiffDIC:
        if not isinstance(other, DIC):
            return NotImplemented
        if self.type != other.type:
            raise ValueError(f"the penalties {self.type} and {other.type} cannot be compared")
        if np.shape(self.deviance) != np.shape(other.deviance):
            raise ValueError("the models have different numbers of observed nodes")
        return DiffDIC((self.deviance + self.penalty) - (other.deviance + other.penalty))


def dic_samples(model: Model, n_iter: int, thin: int = 1, type: str = "pD") -> DIC:
    """Runs `n_iter` further iterations, in two chains or more."""
    if not isinstance(model, Model):
        raise ValueError("the model must be a jaxgibbs.pyjags.Model")
    if type not in ("pD", "popt"):
        raise ValueError(f"type is {type!r}, but must be 'pD' or 'popt'")
    if model.chains < 2:
        raise ValueError(f"{type} compares chains, so it needs 2 or more")
    if n_iter < 1:
        raise ValueError(f"n_iter is {n_iter}, but must be positive")
    if taken := {"deviance", type} & {*model.variables}:
        raise ValueError(f"the model has a variable named {min(taken)}, which hides the monitor: rename it")
    means = model.sample(n_iter, ["deviance", type], thin, "mean")
    return DIC(means["deviance"], means[type], type)
