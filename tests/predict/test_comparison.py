"""Only scores of the same observations are compared."""

import numpy as np
import pytest

import jaxgibbs as jg
from jaxgibbs.predict.points import fingerprint, points_of
from jaxgibbs.results.fit import make_fit

CODE = "model { for (i in 1:length(y)) { y[i] ~ dnorm(m, 1) }; m ~ dnorm(0, 1) }"
Y = np.array([0.5, 2.5, 1.5])


def scores(y):
    model = jg.Model(CODE, {"y": y})
    draws = np.random.default_rng(1).normal(y.sum() / (y.size + 1), (y.size + 1) ** -0.5, (4, 500))
    fit = make_fit({"posterior/m": draws}, {})
    return model.dic(fit), model.marginal_likelihood(fit), model.log_likelihood(fit, {"y": y + 1})


def test_totals_need_the_same_values_and_points_the_same_order_too():
    own, backwards, logs = scores(Y), scores(Y[::-1]), scores(np.log(Y))
    for one, other in (*zip(own, logs, strict=True), (own[2], backwards[2])):
        with pytest.raises(jg.ModelError, match="a and b score different observations"):
            jg.compare({"a": one, "b": other})
    assert jg.compare({"a": own[0], "b": backwards[0]})["dic_diff"].max() < 1e-9
    assert jg.compare({"a": own[1], "b": backwards[1]})["log_bayes_factor"].min() > -1e-9


@pytest.mark.parametrize(
    ("body", "data"),
    [
        ("y[i] ~ dcat(c(1 - p, p))", {"y": [1, 2, None, 2]}),
        ("y[i] ~ dinterval(t[i], 0); t[i] ~ dnorm(p, 1)", {"y": [0, 1, None, 1]}),
        ("y[i] ~ dbern(p * w[i]); w[i] ~ dbern(p)", {"y": [0, 1, 1, None], "w": [None, 1, 1, None]}),
        ("y[i] ~ dbern(p / (1 + z))", {"y": [0, 1, 1, None]}),
    ],
)
def test_other_ways_to_write_the_same_observations_agree(body, data):
    model = jg.Model(f"model {{ for (i in 1:4) {{ {body} }}; p ~ dbeta(1, 1); z ~ dbern(p) }}", data)
    assert fingerprint(points_of(model._compiled).observations()) == fingerprint(np.array([0.0, 1, 1]))
