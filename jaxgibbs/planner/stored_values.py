"""Takes the values of the unknowns from stored chains, whichever plan and format saved them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.layout import fill
from jaxgibbs.engine.saved import SavedChains, UnnamedChains
from jaxgibbs.errors import ModelError
from jaxgibbs.graph import depends
from jaxgibbs.graph.evaluate import Evaluator

Values = dict[Latent, np.ndarray]  # (data set, chain, cell), with NaN where there is none

_VALUES = "values/"
_TOLERANCE = {"float64": 1e-6, "float32": 1e-2}  # of a recomputed node, beside the largest of its variable


def value_names(latents: Sequence[Latent]) -> dict[Latent, str]:
    """Such as `values/beta/0`: the variable, and a count of the arrays that share it."""
    counts: dict[str, int] = {}
    names = {}
    for latent in latents:
        counts[latent.name] = counts.get(latent.name, -1) + 1
        names[latent] = f"{_VALUES}{latent.name}/{counts[latent.name]}"
    return names


def stored_values(joint: FactorGraph, saved: SavedChains, rows: np.ndarray) -> Values:
    """`rows` are the joint's data sets to which the chains belong."""
    if isinstance(saved, UnnamedChains):
        return _unnamed_values(joint, saved, rows)
    named = saved.named()
    parts = ((name.split("/")[1], cells, named[name]) for name, cells in saved.cells.items())
    return _by_cell(joint, parts, named["fault"].shape)


def _by_cell(joint: FactorGraph, parts: Iterable[tuple[str, np.ndarray, np.ndarray]], lead: tuple[int, ...]) -> Values:
    """From the name, the cells and the values of some parts of variables."""
    values = {latent: np.full((*lead, latent.cells.size), np.nan) for latent in joint.latents}
    for name, cells, x in parts:
        for latent in (latent for latent in joint.latents if latent.name == name):
            _, theirs, ours = np.intersect1d(cells, latent.cells, assume_unique=True, return_indices=True)
            values[latent][..., ours] = x[..., theirs]
    return values


def _unnamed_values(joint: FactorGraph, saved: UnnamedChains, rows: np.ndarray) -> Values:
    """Format 1 put the values last among the floats, in the order of the latents. The last draw tells if they fit.

    They need not where today's latents differ, as in a batch that is now grouped. That draw then gives the values.
    """
    lead = next(iter(saved.packed.values())).shape[:2]
    last = {key.removeprefix("posterior/"): x for key, x in saved.last_draw.items() if key.startswith("posterior/")}
    drawn = _by_cell(joint, ((name, np.arange(x.shape[-1]), x) for name, x in last.items()), lead)
    precision = next((dtype for dtype in _TOLERANCE if dtype in saved.packed), "float64")
    floats, sizes = saved.packed.get(precision, np.zeros((*lead, 0))), [latent.cells.size for latent in joint.latents]
    tail = floats[..., floats.shape[-1] - sum(sizes) :].astype(float)
    values = dict(zip(joint.latents, np.split(tail, np.cumsum(sizes, dtype=int), axis=-1), strict=False))
    fits = tail.shape[-1] == sum(sizes) and _is_possible(joint, values, rows)
    if fits and saved.at_draw:
        fits = all(((x == values[latent]) | np.isnan(x)).all() for latent, x in drawn.items())
    in_batch = any(array.data is not None and array.data.ndim > 1 for array in joint.arrays.values())
    if not (fits or saved.same_model or in_batch):
        raise ModelError("with another model or other data: its values do not fit this one")
    if not saved.same_model:
        _recompute(joint, values if fits and saved.at_draw else drawn, last, rows, _TOLERANCE[precision])
    return values if fits else drawn


def _evaluator(values: Values, rows: np.ndarray) -> Evaluator:
    """With one axis for all chains."""
    chains = next(iter(values.values())).shape[1] if values else 1
    return Evaluator.on_host(
        {latent.leaf: x.reshape(-1, x.shape[-1]) for latent, x in values.items()}, rows.repeat(chains)
    )


def _is_possible(joint: FactorGraph, values: Values, rows: np.ndarray) -> bool:
    if any(latent.discrete and (x != np.round(x)).any() for latent, x in values.items()):
        return False
    ev = _evaluator(values, rows)  # one chain is enough, as rounding may have put another on a bound
    return all(np.isfinite(ev(factor.checked)).all(axis=-1).any() for factor in joint.sampled)


def _recompute(
    joint: FactorGraph, values: Values, last: Mapping[str, np.ndarray], rows: np.ndarray, tolerance: float
) -> None:
    """Refuses a draw whose computed and observed cells do not follow from its unknowns and the present data."""
    lacking = {own.leaf: np.ones(own.leaf.size, bool) for own in joint.simulations}
    lacking |= {latent.leaf: np.asarray(np.isnan(x).any(axis=(0, 1))) for latent, x in values.items()}
    ev = _evaluator({latent: np.nan_to_num(x, nan=1) for latent, x in values.items()}, rows)
    ev = ev.given({own.leaf: np.ones(own.leaf.size) for own in joint.simulations})
    for name in last.keys() & joint.arrays.keys():
        array, stored = joint.arrays[name], last[name]
        node = fill(array, [(joint.statement_value(statement), statement.cells) for statement in array.statements])
        try:
            known = ~depends.reads([node], {leaf: mask.astype(int) for leaf, mask in lacking.items()}, 2)[0].toarray()[
                :, 1
            ]
        except depends.Entangled:
            continue
        again = np.broadcast_to(ev(node), (stored.shape[0] * stored.shape[1], array.size)).reshape(stored.shape)
        if array.data is not None:  # a cell that only some data sets observe is simulated in the others
            data = np.atleast_2d(array.data)[rows if array.data.ndim > 1 else slice(None), None]
            again, known = np.where(np.isnan(data), again, data), known | ~np.isnan(data[:, 0])
        scale = 1 + np.abs(stored, where=np.isfinite(stored), out=np.zeros_like(stored)).max()
        with np.errstate(invalid="ignore"):
            # Rounding may tip a comparison in one chain, but not in all.
            differs = known & (np.abs(again - stored) > tolerance * scale).all(axis=1)
        if differs.any():
            row, cell = np.argwhere(differs)[0]
            found = f"{array.label(int(cell))} is {stored[row, 0, cell]:.6g} there, and here {again[row, 0, cell]:.6g}"
            raise ModelError(f"with another model or other data: in its last draw {found}")
