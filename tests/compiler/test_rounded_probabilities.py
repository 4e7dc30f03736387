"""A probability that is 0 or 1 up to rounding is 0 or 1."""

import numpy as np
import pytest

import jaxgibbs as jg

OPTIONS = {"seed": 1, "draws": 500, "warmup": 200, "progress": False, "check_convergence": False}
# In most draws `one` is a little off 1 and `p[3]` a little off 0, on either side.
SHARES = """a ~ dbeta(2, 2)  b ~ dbeta(2, 2)  p[1] <- a * a  p[2] <- (1 - a) * (1 + a)  p[3] <- 1 - p[1] - p[2]
one <- p[2] / (1 - p[1])"""


@pytest.mark.parametrize(
    ("code", "data"),
    [
        ("y ~ dbin(one, 5)", {"y": 5}),
        ("z ~ dbern(one)  y ~ dnorm(z + b, 1)", {"y": 1}),
        ("z ~ dcat(p[])  y ~ dnorm(step(z - 3) + b, 1)", {"y": 1}),
    ],
)
def test_it_says_nothing_of_its_parents(code, data):
    model = jg.Model(f"model {{ {SHARES}  {code} }}", data)
    fit = model.sample(monitor=["a", "one", "p"], **OPTIONS)
    assert (fit["posterior"]["one"].values > 1).any()
    assert (fit["posterior"]["p"].values[..., 2] < 0).any()
    a = jg.summary(fit, "a").iloc[0]
    assert a["ess_bulk"] > 300
    assert a["mean"] == pytest.approx(0.5, abs=4 * 0.05**0.5 / a["ess_bulk"] ** 0.5)


def test_it_can_be_simulated():
    model = jg.Model(f"model {{ {SHARES}  y ~ dbin(one, 5)  z ~ dcat(p[])  k[1:3] ~ dmulti(p[], 4) }}")
    draws = model.simulate(300, monitor=["y", "z", "k"], seed=1)["prior_predictive"]
    assert (draws["y"].values == 5).all()
    assert np.isin(draws["z"].values, [1, 2]).all()
    assert (draws["k"].values[..., 2] == 0).all()


def test_more_than_rounding_is_refused():
    with pytest.raises(jg.ModelError, match="at most 1"):
        jg.Model("model { y ~ dbern(p) }", {"y": 1, "p": 1.0001})
