"""Checks that each data set's objective integrates out the censored values that its own fit would."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.compiler.scope import BadDatasets, require_alike
from jaxgibbs.errors import ModelError
from jaxgibbs.estimate import idle
from jaxgibbs.estimate.censoring import is_decisive
from jaxgibbs.estimate.terms import Term
from jaxgibbs.graph import depends


def require_same_readers(terms: Sequence[Term], pieces: Sequence[Piece]) -> None:
    """Divides a batch if a censored value is left in the terms only because other data sets have rows that read it."""
    evidence = [t for t in terms if t.observed and (is_decisive(t) or depends.jumps([t.factor.density], t.node.leaves))]
    for piece in pieces:
        if not (piece.prior.law.censored or any(piece.leaf in term.node.leaves for term in evidence)):
            continue
        others = [t for t in terms if piece.leaf in t.node.leaves and t not in evidence and t.piece is not piece]
        if shared := depends.upstream(depends.everywhere(term.node for term in others), leaves_of([piece])):
            censored = idle.cells_used([t for t in terms if t in evidence or t.piece is piece], [piece])[piece.leaf]
            require_alike(censored & shared[piece.leaf] & ~idle.cells_used(others, [piece])[piece.leaf])


def refuse_inexact(terms: Sequence[Term], pieces: Sequence[Piece], datasets: int) -> None:
    """Refuses evidence on a value that cannot be integrated out. To maximise over the value would ignore its mass."""
    for term in terms:
        if term.fault and not term.fault.finite:
            blamed = np.broadcast_to(_whole_rows(term, pieces), (datasets, term.rows.size))
            if datasets == 1 or not blamed.any():
                raise _refusal(term, 0)
            having = np.flatnonzero(blamed.any(axis=1)).tolist()
            raise BadDatasets({k: _refusal(term, int(blamed[k].argmax())) for k in having})


def _whole_rows(term: Term, pieces: Sequence[Piece]) -> np.ndarray:
    """The rows that a data set has with all the unknowns that the batch has in them. The axes are (data set, row)."""
    whole = idle.present(term)
    for piece in pieces:
        if piece.active is not None and piece.leaf in term.node.leaves:
            try:
                (reads,) = depends.reads([term.node], {piece.leaf: np.arange(piece.leaf.size)}, piece.leaf.size)
            except depends.Entangled:
                whole = whole & piece.active.all(axis=1, keepdims=True)
            else:
                whole = whole & ((reads @ (~piece.active).T.astype(int)).T == 0)
    return whole


def _refusal(term: Term, row: int) -> ModelError:
    assert term.fault
    statement = term.factor.statement
    problem = f"cannot optimise, as the probability that {statement.label(int(term.rows[row]))} holds"
    problem += f" cannot be computed exactly: {term.fault.reason}"
    remedy = "Let it bound a single scalar node, as in dinterval(t, limit), write its probability in dbern(), "
    return ModelError(problem, statement.relation.span, remedy + "or use sample().")
