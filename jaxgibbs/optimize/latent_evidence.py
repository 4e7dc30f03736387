"""Checks that each data set's objective integrates out the censored values that its own fit would."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgibbs.analysis.censoring import is_decisive
from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.analysis.terms import Term
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.scope import BadDatasets, require_alike
from jaxgibbs.errors import ModelError
from jaxgibbs.graph import depends
from jaxgibbs.optimize import idle


def require_same_readers(terms: Sequence[Term], latents: Sequence[Latent]) -> None:
    """Divides a batch if a censored value is left in the terms only because other data sets have rows that read it."""
    evidence = [t for t in terms if t.observed and (is_decisive(t) or depends.jumps([t.factor.density], t.node.leaves))]
    for latent in latents:
        if not (latent.prior.law.censored or any(latent.leaf in term.node.leaves for term in evidence)):
            continue
        others = [t for t in terms if latent.leaf in t.node.leaves and t not in evidence and t.latent is not latent]
        if shared := depends.upstream(depends.everywhere(term.node for term in others), leaves_of([latent])):
            censored = idle.cells_used([t for t in terms if t in evidence or t.latent is latent], [latent])[latent.leaf]
            require_alike(censored & shared[latent.leaf] & ~idle.cells_used(others, [latent])[latent.leaf])


def refuse_inexact(terms: Sequence[Term], latents: Sequence[Latent], datasets: int) -> None:
    """Refuses evidence on a value that cannot be integrated out. To maximise over the value would ignore its mass."""
    for term in terms:
        if term.fault and not term.fault.finite:
            blamed = np.broadcast_to(_whole_rows(term, latents), (datasets, term.rows.size))
            if datasets == 1 or not blamed.any():
                raise _refusal(term, 0)
            having = np.flatnonzero(blamed.any(axis=1)).tolist()
            raise BadDatasets({k: _refusal(term, int(blamed[k].argmax())) for k in having})


def _whole_rows(term: Term, latents: Sequence[Latent]) -> np.ndarray:
    """The rows that a data set has with all the unknowns that the batch has in them. The axes are (data set, row)."""
    whole = idle.present(term)
    for latent in latents:
        if latent.active is not None and latent.leaf in term.node.leaves:
            try:
                (reads,) = depends.reads([term.node], {latent.leaf: np.arange(latent.leaf.size)}, latent.leaf.size)
            except depends.Entangled:
                whole = whole & latent.active.all(axis=1, keepdims=True)
            else:
                whole = whole & ((reads @ (~latent.active).T.astype(int)).T == 0)
    return whole


def _refusal(term: Term, row: int) -> ModelError:
    assert term.fault
    statement = term.factor.statement
    problem = f"cannot optimise, as the probability that {statement.label(int(term.rows[row]))} holds"
    problem += f" cannot be computed exactly: {term.fault.reason}"
    remedy = "Let it bound a single scalar node, as in dinterval(t, limit), write its probability in dbern(), "
    return ModelError(problem, statement.relation.span, remedy + "or use sample().")
