"""Finds the unknowns whose likelihood levels off within the bulk of their prior.

The posterior then has a plateau, shaped like the prior, beside its peak. An example is the mean `10 + k` of a count,
with `k ~ dgamma(0.001, 0.001)`. A sampler that is tuned to either part does not find the other.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgibbs.analysis.priors import has_quantiles, prior_quantile
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.program.coordinates import Coordinates

_TAILS = ((0.03, 0.2), (0.97, 0.8))  # on each side, the quantiles of the prior between which a plateau is level
_LEVEL, _PEAK = 0.3, 3.0  # changes of the log likelihood that count as none, and as some
_LONG = 5.0  # in unconstrained coordinates
_PROBES = np.linspace(-9, 9, 13)  # the coordinates at which a peak is looked for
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
    lower = Evaluator.on_host({}, 0)(piece.lower)
    pairs = zip(shares, (1e-200, 1e-100), strict=True)
    return [np.maximum(prior_quantile(piece, share), lower + least) for share, least in pairs]


def find_plateaus(model: ModelView, pieces: Sequence[Piece]) -> list[Piece]:
    """Of those with a fixed prior. The likelihood is probed with all other unknowns at ordinary values."""
    pieces = [piece for piece in pieces if has_quantiles(piece)]
    near = model.blanket(pieces)
    ev = Evaluator.on_host({p.leaf: _ordinary(p) for p in model.joint.pieces if p.leaf in near}, 0)
    with np.errstate(all="ignore"):
        return [piece for piece in pieces if _has_plateau(model, ev, piece)]


def _has_plateau(model: ModelView, ev: Evaluator, piece: Piece) -> bool:
    densities = [factor.density for factor in model.factors([piece]) if factor is not piece.prior]
    if not densities:
        return False
    rows = g.concat([g.take(own, np.arange(0, own.size, 1 + own.size // _ROWS)) for own in densities])
    usable = np.isfinite(ev(rows))  # other unknowns' ordinary values may be impossible

    def at(x: np.ndarray) -> np.ndarray:
        return np.asarray(ev.given({piece.leaf: x})(rows)[usable])

    chart = Coordinates([piece]).inverse
    for shares in _TAILS:
        ends = _quantiles(piece, shares)
        far, nearer = map(at, ends)
        if np.abs(far - nearer).sum() < _LEVEL:
            # Weak data are level too. A plateau is long, or else there is a clear peak above it.
            gains = np.array([np.nansum(at(_ordinary(piece, q)) - far) for q in _PROBES])
            length = np.abs(np.subtract(*(ev.given({piece.leaf: x})(chart) for x in ends))).max()
            if (np.abs(gains) if length > _LONG else gains).max() > _PEAK:
                return True
    return False
