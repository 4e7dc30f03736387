"""Constraints on a prior, and the probability that they hold, by which a marginal likelihood must be divided."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxgibbs.analysis.censoring import is_decisive
from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.analysis.terms import Term
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.calls import TOTAL
from jaxgibbs.compiler.forward import Simulation
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.errors import ModelError
from jaxgibbs.graph import depends
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.predict.forward import drawing
from jaxgibbs.predict.predictive import simulate
from jaxgibbs.results.fit import draws_of, group_names

_DRAWS, _NUMBERS, _LEAST_HITS = 400_000, 2e7, 50


def is_constraint(term: Term, latents: Sequence[Latent]) -> bool:
    """A comparison of unknowns that is observed always to hold, as in `one ~ dbern(step(b[2] - b[1]))`."""
    law, data = term.factor.law, term.factor.statement.array.data
    if not (term.observed and term.node.leaves and is_decisive(term)) or law.distribution is TOTAL or data is None:
        return False
    measured = any(p.statement.array.ever_given.any() for p in latents if p.leaf in term.node.leaves)
    compares = term.is_indicator or bool(depends.jumps([law.parameters[0].node], term.node.leaves))
    return compares and not measured and np.nanmin(data) == np.nanmax(data)


def log_mass_of_constraints(
    compiled: Compiled, fixed: Mapping[str, np.ndarray], constraints: list[Term], latents: Sequence[Latent], seed: int
) -> tuple[float, float]:
    """The log probability that draws from the prior meet the constraints, and its standard error."""
    latents = [latent for latent in latents if any(latent.leaf in term.node.leaves for term in constraints)]
    arrays = list(dict.fromkeys(latent.statement.array for latent in latents))
    count = _count(sum(array.size for array in arrays))
    simulated = simulate(compiled, count, [array.name for array in arrays], seed, fixed or None)
    groups = [name for name in group_names(simulated) if name.startswith("prior")]
    draws = {own.name: own.values.reshape(count, -1) for name in groups for own in draws_of(simulated, group=name)}
    values: dict[Leaf, np.ndarray] = {p.leaf: draws[p.name][:, p.cells].astype(float) for p in latents}
    ev = Evaluator.on_host(values)
    holds = np.all([np.all(ev(term.node) > -np.inf, axis=1) for term in constraints], axis=0)
    return _log_share(holds, constraints[0].factor.statement)


def log_mass_within_bounds(latents: Sequence[Latent], constraints: list[Term], seed: int) -> tuple[float, float]:
    """The same for unknowns that bound each other, whose prior is that without the bounds, restricted to them."""
    leaves, draws = leaves_of(latents), []
    for latent in latents:
        law = latent.prior.law
        if constraints or not latent.prior.leaves <= leaves or any(x.node.leaves for x in law.parameters):
            problem = f"{latent.label} and other nodes bound each other, and with the unknowns or constraints around "
            remedy = "Put them in order with sort(), or bound each by the one before it with T(,)."
            raise ModelError(f"{problem}them their prior cannot be normalised", latent.statement.relation.span, remedy)
        free = replace(law, lower=None, upper=None, mutual=False)
        draws.append(Simulation(latent.leaf, latent.statement, latent.prior.rows, free, (None, None), None).draw)
    count = _count(sum(leaf.size for leaf in leaves))
    values = dict(zip((latent.leaf for latent in latents), drawing(draws)({}, count, seed), strict=True))
    ev, holds = Evaluator.on_host(values), np.ones(count, bool)
    for latent in latents:
        for end, sign in ((latent.prior.law.lower, 1), (latent.prior.law.upper, -1)):
            if end:
                holds &= np.all(sign * (values[latent.leaf] - ev(end.flat(latent.rows))) >= 0, axis=1)
    return _log_share(holds, latents[0].statement)


def _count(cells: int) -> int:
    return int(np.clip(_NUMBERS / cells, 1000, _DRAWS))


def _log_share(holds: np.ndarray, statement: Statement) -> tuple[float, float]:
    if (hits := int(holds.sum())) < _LEAST_HITS:
        problem = (
            f"the constraint of {statement.array.name} holds in only {hits} of {holds.size:,} draws from the prior"
        )
        remedy = "Build it into the prior, with T(,) or sort(), which needs no simulation."
        raise ModelError(f"{problem}, so the prior cannot be normalised", statement.relation.span, remedy)
    return math.log(hits / holds.size), math.sqrt(1 / hits - 1 / holds.size)
