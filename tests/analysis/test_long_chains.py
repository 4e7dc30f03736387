"""A hidden Markov chain that is long enough to be cut into blocks, against the forward and backward recursions."""

import jax
import numpy as np
import scipy.stats

import jaxgibbs as jg
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph.evaluate import Evaluator

CODE = """model {
  z[1] ~ dcat(A[1, ])
  for (t in 2:67) { z[t] ~ dcat(A[z[t - 1], ]) }
  for (t in 1:67) { y[t] ~ dnorm(z[t], 1) }
}"""
MOVES = np.array([[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0.3, 0.1, 0.6]])


def test_its_draws_and_its_increments_are_exact():
    y = np.random.default_rng(1).normal(2, 1.3, 67)
    weights = MOVES * scipy.stats.norm.pdf(y[:, None, None], np.arange(1, 4))
    forward, backward = [np.eye(3)[0]], [np.ones(3)]
    for early, late in zip(weights, weights[::-1], strict=True):
        forward, backward = [*forward, forward[-1] @ early], [late @ backward[0], *backward]
    pairs = np.array(forward)[:-1, :, None] * weights * np.array(backward)[1:, None] / forward[-1].sum()

    model = jg.Model(CODE, {"A": MOVES, "y": y})
    fit = model.sample(draws=4000, warmup=0, chains=1, thin=1, seed=1, progress=False, check_convergence=False)
    z, counts = fit["posterior"]["z"].values[0].astype(int) - 1, np.zeros((66, 3, 3))
    np.add.at(counts, (np.arange(66), z[:, :-1], z[:, 1:]), 1)
    least, most = scipy.stats.binom.interval(1 - 1e-7, 4000, pairs[1:])
    assert np.all((counts >= least) & (counts <= most))

    (update,) = model.plan().updates
    assert "forward filtering" in update.title
    tables = update.sum.whole_tables(ModelView(model.plan().joint).terms(update.latents))
    with precision_scope("float64"):
        increments = np.array(jax.jit(lambda: update.sum.increments(Evaluator.traced({}), tables))())
    rest = sum(Evaluator.on_host({})(node).sum() for node in tables.rest)
    np.testing.assert_allclose(increments.sum() + rest, np.log(forward[-1].sum()))
