"""The convergence check on unknowns that never move. The draws are made by hand, so no sampler decides the outcome."""

import numpy as np
import pytest

import jaxgibbs as jg
from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.results import convergence
from jaxgibbs.results.fit import make_fit

RUN = {"chains": 4, "draws": 1000}
TOTAL = "a ~ dpois(10); b ~ dpois(10); ok ~ dbern(equals(a + b, n))"


def draws(value):
    """A function of a generator and a shape gives draws that move. Anything else is held."""
    if callable(value):
        return value(np.random.default_rng(1), (4, 1000))
    return np.broadcast_to(np.array(value, float), (4, 1000, *np.shape(value)))


def chance(rng, shape):
    return rng.uniform(0.3, 0.7, shape)


def frozen(code, data, **values):
    joint = jg.Model(f"model {{ {code} }}", data)._compiled.joint
    fit = make_fit({f"posterior/{name}": draws(x) for name, x in values.items()}, RUN)
    convergence.note_frozen(fit, [(joint, np.arange(1), {})])
    found = fit.attrs.get("frozen")
    assert any(f"never moved from one value of {found}," in text for text in convergence.problems(fit)) == bool(found)
    return found


@pytest.mark.parametrize(
    ("code", "data", "values", "named"),
    [
        (TOTAL, {"ok": 1, "n": 20}, {"a": 10, "b": 10}, "a, b"),
        ("a ~ dpois(10); b ~ dpois(10); y ~ dnorm(2 * a + 3 * b, 1.0E4)", {"y": 50}, {"a": 10, "b": 10}, "a, b"),
        ("m ~ dnorm(0, 1); y ~ dnorm(m, 1)", {"y": 1}, {"m": 0.5}, "m"),
        ("z ~ dbern(0.5); y ~ dnorm(z, 1)", {"y": 1}, {"z": 1}, "z"),
        (
            "for (i in 1:2) { for (j in 1:2) { n[i, j] ~ dpois(5) }; r[i] ~ dsum(n[i, 1], n[i, 2]);"
            "c[i] ~ dbern(equals(sum(n[, i]), 10)) }",
            {"r": [10, 10], "c": [1, 1]},
            {"n": np.full((2, 2), 5)},
            "n[1,1], n[1,2], n[2,1], n[2,2]",
        ),
        (
            "for (i in 1:30) { z[i] ~ dbern(0.5) }; ok ~ dbern(equals(sum(z), 15))",
            {"ok": 1},
            {"z": [0, 1] * 15},
            "other nodes",
        ),
    ],
)
def test_an_unknown_with_mass_elsewhere_fails(code, data, values, named):
    assert frozen(code, data, **values).endswith(named)


@pytest.mark.parametrize(
    ("code", "data", "values"),
    [
        (TOTAL, {"ok": 1, "n": 0}, {"a": 0, "b": 0}),
        ("z ~ dbern(p); y ~ dbin(z * 0.5, 3); p ~ dbeta(1, 1)", {"y": 1}, {"z": 1, "p": chance}),
        ("for (i in 1:2) { z[i] ~ dcat(c(1, 1)); y[i] ~ dnorm(10 * z[i], 1) }", {"y": [10, 20]}, {"z": [1, 2]}),
        (
            "z[1] <- 1; for (t in 2:40) { z[t] ~ dbern(p * z[t - 1]) }; y ~ dbern(0.5 * z[40]); p ~ dbeta(1, 1)",
            {"y": 1},
            {"z": np.ones(40), "p": chance},
        ),
        ("for (i in 1:20) { z[i] ~ dbern(0.3) }; y ~ dbern(max(z))", {"y": 0}, {"z": np.zeros(20)}),
        ("a ~ dcat(c(1, 1, 1)); b ~ dcat(c(1, 1, 1)); y ~ dnorm(10 * a + b, 100)", {"y": 23}, {"a": 2, "b": 3}),
        ("a ~ dnorm(0, 1); b ~ dnorm(0, 1); y ~ dsum(a, b)", {"y": 3, "b": 1}, {"a": 2}),
        ("y ~ dnorm(m, 1); m ~ dnorm(0, 1); k <- 0 * m; w ~ dbern(0)", {"y": 1}, {"m": chance, "k": 0, "w": 0}),
    ],
)
def test_an_unknown_that_is_rightly_constant_passes(code, data, values):
    assert frozen(code, data, **values) is None


def test_a_batch_names_the_data_set_and_reads_unmonitored_unknowns_from_the_last_state():
    model, totals = jg.Model(f"model {{ {TOTAL} }}", {"ok": 1, "n": 1}), np.array([0, 20, 0])
    fit = make_fit({"posterior/a": draws(totals / 2)}, RUN, batch=True)
    groups = []
    for own in split_batch(model._compiled, {"n": totals}).groups:
        half = np.broadcast_to(totals[own.numbers, None, None] / 2, (own.numbers.size, 4, 1))
        groups.append((own.joint, own.numbers, dict.fromkeys(own.joint.latents, half)))
    convergence.note_frozen(fit, groups)
    assert fit.attrs["frozen"] == "a in data set 2"
