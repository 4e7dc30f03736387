"""Once sampling has finished, nothing that follows loses the draws."""

import warnings

import pytest

import jaxgibbs as jg

MODEL = jg.Model("model { for (i in 1:3) { y[i] ~ dnorm(m, 1) }  m ~ dnorm(0, 1) }", {"y": [1, 2, 3]})


@pytest.mark.parametrize("fault", [MemoryError, KeyboardInterrupt, jg.ModelError("no room")])
@pytest.mark.parametrize("step", ["predict.scores.add_log_likelihood", "results.convergence.check"])
def test_a_step_that_fails_leaves_the_fit(step, fault, monkeypatch):
    def failing(*arguments, **options):
        raise fault

    monkeypatch.setattr(f"jaxgibbs.{step}", failing)
    with pytest.warns(jg.ModelWarning, match="The fit has all its draws"):
        fit = MODEL.sample(500, seed=1, log_likelihood=True)
    assert fit["posterior"]["m"].shape == (4, 500)


def test_a_warning_that_is_raised_carries_the_fit():
    with warnings.catch_warnings(), pytest.raises(jg.ConvergenceWarning) as raised:
        warnings.simplefilter("error", jg.ConvergenceWarning)
        MODEL.sample(5, seed=1)
    assert raised.value.fit["posterior"]["m"].shape == (4, 5)
