"""Finds the unknowns whose likelihood levels off within the bulk of their prior.

The posterior then has a plateau, shaped like the prior, beside its peak. An example is the mean `10 + k` of a count,
with `k ~ dgamma(0.001, 0.001)`. A sampler that is tuned to either part does not find the other.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.library.backend import NUMPY
from jaxgibbs.program.coordinates import Coordinates

_TAILS = ((0.03, 0.2), (0.97, 0.8))  # on each side, the quantiles of the prior between which a plateau is level
_LEVEL, _PEAK = 0.3, 3.0  # changes of the log likelihood that count as none, and as some
_ROWS = 1000  # of each factor that are looked at
_ORDINARY = 0.3  # an unconstrained coordinate at which nothing cancels or saturates


def _ordinary(piece: Piece, coordinate: float = _ORDINARY) -> np.ndarray:
    if piece.discrete or piece.tied:
        ends = (Evaluator.on_host({}, 0)(end) for end in (piece.lower, piece.upper))
        return np.clip(np.full(piece.leaf.size, 1.0), *ends)
    own = Coordinates([piece])
    return np.asarray(Evaluator.on_host({own.leaf: np.full(own.leaf.size, coordinate)}, 0)(own.values[piece.leaf]))


def _quantiles(piece: Piece, shares: tuple[float, float]) -> list[np.ndarray]:
    """Of the prior within its bounds. Those that underflow stay far apart, so as not to pass for a level stretch."""
    law, ev = piece.prior.law, Evaluator.on_host({}, 0)
    record, lower, upper = law.distribution, ev(piece.lower), ev(piece.upper)
    assert record.quantile and record.log_cdf
    parameters = [np.broadcast_to(ev(value.flat(piece.rows)), piece.rows) for value in law.parameters]
    below, within = (np.exp(record.log_cdf(NUMPY, end, *parameters)) for end in (lower, upper))
    points = (record.quantile(NUMPY, below + share * (within - below), *parameters) for share in shares)
    return [np.clip(x, lower + least, upper) for x, least in zip(points, (1e-200, 1e-100), strict=True)]


def find_plateaus(model: ModelView, pieces: Sequence[Piece]) -> list[Piece]:
    """Of those with a fixed prior. The likelihood is probed with all other unknowns at ordinary values."""
    pieces = [p for p in pieces if p.prior.leaves == {p.leaf} and not any(v.shape for v in p.prior.law.parameters)]
    pieces = [p for p in pieces if p.prior.law.distribution.quantile and p.prior.law.distribution.log_cdf]
    near = model.blanket(pieces)
    ev = Evaluator.on_host({p.leaf: _ordinary(p) for p in model.joint.pieces if p.leaf in near}, 0)
    with np.errstate(all="ignore"):
        return [piece for piece in pieces if _has_plateau(model, ev, piece)]


def _has_plateau(model: ModelView, ev: Evaluator, piece: Piece) -> bool:
    densities = [factor.density for factor in model.factors([piece]) if factor is not piece.prior]
    if not densities:
        return False
    rows = g.concat([g.take(own, np.arange(0, own.size, 1 + own.size // _ROWS)) for own in densities])
    here = ev(rows)
    usable = np.isfinite(here)  # other unknowns' ordinary values may be impossible

    def at(x: np.ndarray) -> np.ndarray:
        return np.asarray(ev.given({piece.leaf: x})(rows)[usable])

    for shares in _TAILS:
        far, nearer = map(at, _quantiles(piece, shares))
        if np.abs(far - nearer).sum() < _LEVEL:
            others = [here[usable], *(at(_ordinary(piece, q)) for q in (-8.0, -3.0, 3.0, 8.0))]
            if any(np.nansum(np.abs(own - far)) > _PEAK for own in others):
                return True
    return False
