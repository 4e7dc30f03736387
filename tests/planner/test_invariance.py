"""Every rule leaves the posterior invariant, and the test of that fails when the rule is broken."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from geweke import Experiment
from geweke_models import MODELS

from jaxgibbs.analysis import dependent_bounds, discrete, transforms
from jaxgibbs.analysis.sparse_cholesky import CholeskyFactor, SparseCholesky
from jaxgibbs.compiler import factors
from jaxgibbs.graph import algebra, depends
from jaxgibbs.graph import algebra as g
from jaxgibbs.mcmc import laplace
from jaxgibbs.mcmc.metric import Metric
from jaxgibbs.numerics import forward, variates
from jaxgibbs.planner.rules import enumeration, exchange, gradient, jumps, relaxation, slicing, summing
from jaxgibbs.planner.update import Move


def awkward(tuning):
    """Tuning as warm-up might leave it, with nothing at a value that could hide an error."""
    rng, new = np.random.default_rng(3), {}
    if "stretch" in tuning:
        size = tuning["scale"].size
        basis = np.linalg.qr(rng.normal(size=(size, size)))[0]
        new |= {"scale": rng.uniform(0.4, 0.9, size), "basis": basis, "stretch": rng.uniform(0.3, 2, size)}
        new["log_step"] = np.log(0.4)
    if "information" in tuning:
        size = tuning["information"].size
        new |= {"information": rng.uniform(0.2, 2, size), "pull": rng.normal(size=size)}
    if "tries" in tuning:
        size = tuning["centre"].size
        root = np.tril(rng.uniform(-0.4, 0.4, (size, size)), -1) + np.diag(rng.uniform(0.7, 1.2, size))
        new |= {"tries": np.array(2.0), "centre": np.full(size, 0.3), "root": root, "whiten": np.linalg.inv(root)}
    if "anchor" in tuning and "sum" in tuning:
        new["anchor"] = rng.integers(5, 20, tuning["anchor"].shape).astype(float)
    if "rejections" in tuning:
        new["rejections"] = np.array(0.5)
    if "evidence" in tuning:
        size = tuning["anchor"].size
        new |= {"anchor": rng.normal(size=size), "evidence": rng.uniform(1, 50, size), "rate": np.array(0.9)}
    if "width" in tuning:
        new["width"] = tuning["width"] * rng.uniform(0.1, 1, tuning["width"].shape) + 0.3
    assert new.keys() <= tuning.keys()
    return new


def experiment(name):
    code, simulate, _, plain = MODELS[name]
    return Experiment(code, simulate, plain)


JUMPING = ["selection", "mixture_priors", "change_points", "plateau"]


@pytest.mark.parametrize("name", [name for name in MODELS if name not in JUMPING])
def test_a_sweep_keeps_the_joint_distribution(name):
    own = experiment(name)
    for words in MODELS[name][2]:
        assert any(words in update.title for update in own.plan.updates), own.plan
    outcome = own.run(tune=awkward)
    assert outcome.faults == 0
    assert len(outcome.moved) == len(own.plan.joint.latents)
    assert min(outcome.moved.values()) > 0.2, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst


def test_the_relaxed_move_alone_keeps_the_joint_distribution():
    outcome = experiment("population").run(only="real numbers", tune=awkward)
    assert min(outcome.moved.values()) > 0.1, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst


@pytest.mark.parametrize("name", JUMPING)
def test_jumps_alone_keep_the_joint_distribution(name):
    own = experiment(name)
    assert all(words in str(own.plan) for words in MODELS[name][2]), own.plan
    outcome = own.run(only="jumps", tune=awkward)
    assert min(outcome.moved.values()) > 0.2, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst


def test_the_spare_slices_keep_the_joint_distribution():
    def frozen(tuning):
        return {"log_step": np.array(-40.0)} if "log_step" in tuning else {}

    outcome = experiment("tethered").run(tune=frozen)
    assert min(outcome.moved.values()) > 0.9, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst


def wrap(owner, name, wrong):
    """A fault in which `wrong(original, *arguments)` stands for a function or a method."""

    def plant(patch):
        original = getattr(owner, name)
        patch.setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrong(original, *a, **k)))

    return plant


def _noise_too_large(draw, self, ev, parts, shift, normal):
    return draw(self, ev, parts, shift, 1.2 * normal)


def _wrong_fill(draw, self, ev, *rest):
    carried = {step.sums: step.carried.size for step in self.rounds}

    def segment(x, index, size):
        return ev.segment(x.at[carried[index] :].multiply(0.6) if index in carried else x, index, size)

    return draw(self, SimpleNamespace(take=ev.take, segment=segment), *rest)


def _wrong_determinant(draw, *arguments):
    x, log_determinant = draw(*arguments)
    return x, 0.7 * log_determinant


def _no_jacobian(name):
    def wrong(transform, latent, free):
        own = transform(latent, free)
        return replace(own, log_jacobian=g.apply("*", 0, own.log_jacobian)) if latent.name == name else own

    return wrap(transforms, "transform", wrong)


def _fixed_width(between, kind, q, x, lower, upper):
    value, _, inverse = between(kind, q, x, lower, upper)
    return value, between(kind, q, x, g.literal(0), g.literal(1))[1], inverse


def _flat_transform(transform, latent, free):
    own = transform(latent, free)
    return replace(own, log_jacobian=g.literal(0)) if latent.name == "cut" else own


def _no_rescaling_jacobian(init, self, *arguments):
    init(self, *arguments)
    self.log_determinant *= 0


def _stale_states(step, self, ev, tuning, *_):
    return Move({}, True, tuning)


def _always_alone(init, self, *arguments):
    init(self, *arguments)
    self._alone = True


def _centred_block(decoded, self, ev, anchor, state):
    """A block that follows the count is the tempting mistake: the move back has another block."""
    return state + ev(self.counts) - 3


def _no_coupling(init, self, *arguments):
    init(self, *arguments)
    self._coupling = g.literal(0)


def _flattened(move, noise, log_density, *rest):
    return move(noise, lambda x: 0.6 * log_density(x), *rest)


def _shifted(by):
    return lambda draw, noise, a, *rest, **options: draw(noise, a + by, *rest, **options)


def _flattened_exact(init, self, *arguments):
    init(self, *arguments)
    self._exact = algebra.apply("*", 0.5, self._exact)
    self.needs = [*self.needs, self._exact]


def _transform_without_its_constant(log_slope, self, ev):
    return lambda q: log_slope(self, ev)(q) - 1.8


def _always_upwards(other_value, self, ev, noise, now, cells):
    return jnp.maximum(other_value(self, ev, noise, now, cells), other_value(self, ev, noise, now, cells))


FAULTS = {
    "jump judged by a flattened proposal": (
        "selection",
        "jumps",
        wrap(laplace.Fit, "log_densities", lambda f, *a: 0.6 * f(*a)),
    ),
    "jump with a Jacobian up to a constant": (
        "plateau",
        "jumps",
        wrap(jumps.Jump, "_log_slope", _transform_without_its_constant),
    ),
    "jump of a switch that is not symmetric": (
        "change_points",
        "jumps",
        wrap(jumps.Jump, "_other_value", _always_upwards),
    ),
    "dense normal draw too wide": ("conjugate", "normal", wrap(SparseCholesky, "draw", _noise_too_large)),
    "multivariate draw too wide": ("multivariate", "normal", wrap(SparseCholesky, "draw", _noise_too_large)),
    "eliminated draw too wide": ("effects", "normal", wrap(SparseCholesky, "draw", _noise_too_large)),
    "wrong fill in a chain": ("banded", "normal", wrap(SparseCholesky, "draw", _wrong_fill)),
    "t weights of the wrong shape": ("mixtures", "normal", wrap(variates, "gamma", _shifted(-0.5))),
    "Laplace weights too large": (
        "mixtures",
        "normal",
        wrap(variates, "inverse_gaussian", lambda draw, *a: 1.5 * draw(*a)),
    ),
    "marginal density with a wrong determinant": (
        "effects",
        "marginal",
        wrap(SparseCholesky, "draw", _wrong_determinant),
    ),
    "marginal density without a Jacobian": ("effects", "marginal", _no_jacobian("sd.u")),
    "gamma shape": ("conjugate", "gamma", wrap(variates, "gamma", _shifted(0.5))),
    "beta shape": ("conjugate", "beta", wrap(variates, "beta", _shifted(1))),
    "Dirichlet weights": ("conjugate", "Dirichlet", wrap(variates, "dirichlet", _shifted(0.25))),
    "Wishart freedom": (
        "multivariate",
        "Wishart",
        wrap(variates, "wishart", lambda draw, noise, rate, freedom: draw(noise, rate, freedom + 1)),
    ),
    **{
        f"Jacobian of {name}": ("transforms", "Hamiltonian", _no_jacobian(name))
        for name in ("above", "below", "between", "wide", "q", "P")
    },
    "Jacobian without the moving width": ("tethered", "Hamiltonian", wrap(transforms, "_between", _fixed_width)),
    "Jacobian of a chain of bounds": ("tethered", "Hamiltonian", wrap(dependent_bounds, "transform", _flat_transform)),
    "momentum too small": ("shared", "Hamiltonian", wrap(Metric, "momentum", lambda f, *a: 0.7 * f(*a))),
    "rescaling without its Jacobian": (
        "rescaled",
        "Hamiltonian",
        wrap(CholeskyFactor, "__init__", _no_rescaling_jacobian),
    ),
    "gradient kept after the density changed": ("shared", None, wrap(gradient.Gradient, "__init__", _always_alone)),
    "summed-out states not redrawn": ("occupancy", "Hamiltonian", wrap(summing.Redraw, "step", _stale_states)),
    "sum over states": ("occupancy", "Hamiltonian", wrap(forward, "sum_out", lambda f, table: f(0.8 * table))),
    "sum over paths": ("chains", "Hamiltonian", wrap(forward, "sum_out_chains", lambda f, table: f(0.7 * table))),
    "draw of states": ("occupancy", "among 2", wrap(forward, "draw_states", lambda f, noise, t: f(noise, 0.5 * t))),
    "draw of paths": ("chains", "filtering", wrap(forward, "draw_chains", lambda f, noise, t: f(noise, 0.5 * t))),
    "block that follows its count": (
        "counts",
        "Hamiltonian",
        wrap(discrete.CountSum, "_decoded", _centred_block),
    ),
    "rounded proposal judged by a flattened density": (
        "population",
        "real numbers",
        wrap(relaxation.Relaxed, "__init__", _flattened_exact),
    ),
    "sum over joint values": ("groups", "Hamiltonian", wrap(forward, "sum_out", lambda f, table: f(0.6 * table))),
    "enumeration on a wrong sum": ("nested", "3 values", wrap(discrete, "_log_sum", lambda f, *a: 0.5 * f(*a))),
    "coupling ignored": ("coupled", "couple", wrap(enumeration.LooselyCoupled, "__init__", _no_coupling)),
    "neighbours of one colour": ("coloured", "colours", wrap(depends, "colour", lambda f, matrix: f(matrix) // 2)),
    "slice of a flattened density": ("shared", "slice", wrap(slicing, "slice_move", _flattened)),
    "discrete slice of a flattened density": ("counts", "discrete slice", wrap(slicing, "slice_move", _flattened)),
    "exchange on a flattened density": ("sums", "colours", wrap(exchange, "slice_move", _flattened)),
    "censored and truncated mass": ("censored", "Hamiltonian", wrap(factors, "_log_mass", lambda f, *a: 0.7 * f(*a))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_error_is_caught(fault, monkeypatch):
    name, update, plant = FAULTS[fault]
    plant(monkeypatch)
    outcome = experiment(name).run(only=update, tune=awkward)
    assert outcome.z > outcome.limit
