"""Counts that are seen through subsets and removals."""

from geweke_models.tools import model, planted, wrap
from jaxgibbs.analysis import sightings
from jaxgibbs.graph import algebra


@model(
    """a ~ dbeta(4, 3); p ~ dbeta(3, 4)
    for (i in 1:10) {
      z[i] ~ dbern(0.7); M[i] ~ dpois(5); w[i] ~ dbin(p / 2, M[i])
      for (k in 1:2) {
        N[i, k] ~ dbin(a * (1 + z[i]) / 2, M[i]); y[i, k] ~ dbin(p, N[i, k]); v[i, k] ~ dbin(p, N[i, k] - y[i, k])
      }
    }""",
    ["with M, z, N summed out", "seen and unseen"],
)
def temporary_emigration(rng, n):
    a, p, z = rng.beta(4, 3, (n, 1)), rng.beta(3, 4, (n, 1)), rng.binomial(1, 0.7, (n, 10))
    total = rng.poisson(5, (n, 10))
    present = rng.binomial(total[..., None], (a * (1 + z) / 2)[..., None], (n, 10, 2))
    first = rng.binomial(present, p[..., None])
    seen = {"w": rng.binomial(total, p / 2), "y": first, "v": rng.binomial(present - first, p[..., None])}
    return {}, {"a": a, "p": p, "z": z, "M": total, "N": present}, seen


def _drawn_by_the_prior(subset, latent, *arguments):
    """An animal that was not seen is less likely to be in the subset than its prior says."""
    own, shown = subset(latent, *arguments)
    return own._replace(chance=algebra.spread(latent.prior.law.parameters[0].flat(latent.rows), latent.rows)), shown


planted(
    "subset that ignores being missed",
    "temporary_emigration",
    "seen and unseen",
    wrap(sightings, "_subset", _drawn_by_the_prior),
)
