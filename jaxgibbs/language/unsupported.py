"""What WinBUGS, OpenBUGS and NIMBLE have and jaxgibbs lacks, each with what to do instead."""

from __future__ import annotations

from jaxgibbs.errors import ModelError, Span

OWN_CODE = (
    "If it is your own, such as a nimbleFunction, write it in JAX and pass it to Model in functions= or distributions= "
    "(see docs/extending.md)."
)
ODE = "Solve the equations in a JAX function, and pass that to Model in functions= (see docs/extending.md)."
_JUMPS = (
    "It belongs to reversible jump. Fix the largest number of terms, and switch each on or off with a dbern indicator: "
    "b[j] <- g[j] * effect[j] with g[j] ~ dbern(p)."
)
_REMEDIES = {
    "cut": (
        "A model with a cut has no joint density to sample. Fit the part above the cut first, and then the rest for "
        "each of some of its draws, with the cut node as data (sample_batch runs those together). "
        "To let the evidence flow both ways, remove the cut."
    ),
    **dict.fromkeys(("D", "ode", "ode.solution", "ode.block"), ODE),
    **dict.fromkeys(("integral", "solution"), OWN_CODE),
    **dict.fromkeys(
        ("replicate.post", "replicate.postM", "replicate.prior", "post.p.value", "prior.p.value", "p.valueM"),
        "Give the replicate a ~ relation of its own, such as y.rep[i] ~ dnorm(mu[i], tau), and compare by step().",
    ),
    **dict.fromkeys(
        ("cumulative", "density", "deviance"),
        'Give dialect="winbugs", or write the distribution out, as in cdf.norm(x, mu, tau), pdf.norm and dev.norm.',
    ),
    "dCRP": "Write the Dirichlet process by stick breaking, with dcat labels and a largest number of clusters.",
    "dlkj_corr_cholesky": "Give the precision matrix a dscaled.wishart prior, or each correlation its own prior.",
}


def unsupported(name: str, span: Span) -> ModelError | None:
    """The error for a function or distribution that is not there, if another dialect has it."""
    jumps = name.startswith(("jump.", "co.selection")) or "spline." in name
    remedy = _JUMPS if jumps else _REMEDIES.get(name)
    return ModelError(f"{name}() is not supported", span, remedy) if remedy else None
