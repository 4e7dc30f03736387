"""Quantiles of the priors that have no unknown parameter."""

from __future__ import annotations

import numpy as np

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.library.backend import NUMPY


def has_quantiles(piece: Piece) -> bool:
    record, law = piece.prior.law.distribution, piece.prior.law
    is_fixed = piece.prior.leaves <= {piece.leaf} and not any(node.leaves for v in law.values for node in v.nodes)
    return bool(is_fixed and record.quantile and record.log_cdf) and not any(value.shape for value in law.parameters)


def prior_quantile(piece: Piece, share: float) -> np.ndarray:
    """Of each cell, within its bounds. In a batch it is that of the first data set."""
    law, ev = piece.prior.law, Evaluator.on_host({}, 0)
    record, lower, upper = law.distribution, ev(piece.lower), ev(piece.upper)
    assert record.quantile and record.log_cdf
    parameters = [np.broadcast_to(ev(value.flat(piece.rows)), piece.rows) for value in law.parameters]
    with np.errstate(all="ignore"):
        below, within = (np.exp(record.log_cdf(NUMPY, end, *parameters)) for end in (lower - piece.discrete, upper))
        return np.asarray(np.clip(record.quantile(NUMPY, below + share * (within - below), *parameters), lower, upper))
