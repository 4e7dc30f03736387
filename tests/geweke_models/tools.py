"""The tables of models and of planted errors, and what their entries share."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import scipy.stats

from jaxgibbs.analysis import transforms
from jaxgibbs.graph import algebra as g
from jaxgibbs.planner import policy
from jaxgibbs.planner.policy.leaps import unit_leaps

MODELS, FAULTS = {}, {}
RATE = np.array([[2.0, 0.7], [0.7, 1.0]])


class Case(NamedTuple):
    code: str
    simulate: Callable
    updates: list[str]  # words that the plan must have, each in the title of one update
    plain: tuple[str, ...]
    alone: str | None  # if the test is of the updates with these words in their title, and not of the whole sweep
    leaping: tuple[str, ...]  # the variables that get leaps for each subject, which otherwise only warm-up brings in
    patches: tuple  # of an owner, a name and a value, which let a small model have what only large ones get

    @contextlib.contextmanager
    def planning(self):
        """The context in which to make its plans."""

        def leap(selection):
            selection.take(unit_leaps(selection, self.leaping))

        with contextlib.ExitStack() as stack:
            for patch in ((policy, "STAGES", (*policy.STAGES, leap)), *self.patches):
                stack.enter_context(mock.patch.object(*patch))
            yield


def model(code, updates, plain=(), alone=None, leaping=(), patches=()):
    def register(simulate):
        MODELS[simulate.__name__] = Case(f"model {{ {code} }}", simulate, updates, plain, alone, leaping, patches)
        return simulate

    return register


def planted(name, case, update, plant):
    """An error that the test of a `case` must catch, when it runs the updates with those words in their title."""
    FAULTS[name] = case, update, plant


@functools.singledispatch
def awkward(parameters, rng):
    """Parameters as warm-up might leave them, with nothing at a value that could hide an error."""
    return parameters._make(awkward(part, rng) for part in parameters) if isinstance(parameters, tuple) else parameters


def wrap(owner, name, wrong):
    """A fault in which `wrong(original, *arguments)` stands for a function or a method."""

    def plant(patch):
        original = getattr(owner, name)
        patch.setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrong(original, *a, **k)))

    return plant


def no_jacobian(name):
    def wrong(transform, latent, free):
        own = transform(latent, free)
        return replace(own, log_jacobian=g.apply("*", 0, own.log_jacobian)) if latent.name == name else own

    return wrap(transforms, "transform", wrong)


def flattened(move, noise, log_density, *rest):
    return move(noise, lambda x: 0.6 * log_density(x), *rest)


def choose(rng, weights):
    """A category from 1, by the weights on the last axis."""
    sums = np.cumsum(weights, axis=-1)
    return 1 + np.sum(sums < rng.uniform(size=(*sums.shape[:-1], 1)) * sums[..., -1:], axis=-1)


def pick(table, labels):
    """Each lane's entries of its own table."""
    return table[np.arange(len(table)).reshape(-1, *[1] * (labels.ndim - 1)), labels - 1]


def wishart(rng, rate, freedom, lanes):
    return scipy.stats.wishart(freedom, np.linalg.inv(rate)).rvs(lanes, random_state=rng)


def around(rng, mean, precision):
    """Multivariate normal draws with the axes (lane, row, element), given one precision matrix a lane."""
    root = np.linalg.cholesky(np.linalg.inv(precision))
    return mean + np.einsum("lij,lrj->lri", root, rng.normal(size=mean.shape))
