"""The observed cells of a fit, laid out as ArviZ's predictive checks need them.

Those checks pair `observed_data`, `posterior_predictive` and `log_likelihood` cell by cell, and none may be missing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.numerics.blocks import row_blocks
from jaxgibbs.results.fit import Draws, Fit, as_tree, data_of, from_tree, group_names, make_fit, model_name

if TYPE_CHECKING:
    import xarray as xr

    from jaxgibbs.compiler.relations import Relations

OBSERVED, PREDICTIVE = "observed_data", "posterior_predictive"
WHOLE = "_whole"  # ends the name of the group that has every cell of the variables that were cut down

_LEADING = ("chain", "draw", "dataset")


def as_counts(relations: Relations, name: str, values: np.ndarray) -> np.ndarray:
    """Values of a variable, as integers if the model makes them counts and none is missing."""
    array = relations.arrays.get(name)
    nodes = [relations.leaves.get(s) or relations.values[s] for s in array.statements] if array else []
    if not any(node.leaves for node in nodes) or not all(node.range.whole for node in nodes):
        return values
    counts = np.empty(values.shape, np.int64)
    for rows in row_blocks(values) if values.ndim else [...]:
        with np.errstate(invalid="ignore"):
            counts[rows] = values[rows]
        if not np.array_equal(counts[rows], values[rows]):
            return values
    counts.flags.writeable = values.flags.writeable
    return counts


def only_cells(variable: xr.DataArray, kept: np.ndarray) -> xr.DataArray:
    """The cells that a mask keeps.

    If they fill whole rows and columns, the axes stay and keep their coordinates. Otherwise the cells lie along one
    axis, with labels such as `y[2,1]`.
    """
    import xarray as xr

    if kept.all():
        return variable
    leading = [str(axis) for axis in variable.dims if axis in _LEADING]
    axes = variable.dims[len(leading) :]
    places = np.nonzero(kept.reshape(variable.shape[len(leading) :]))
    used = [np.unique(place) for place in places]
    if np.prod([own.size for own in used]) == places[0].size:
        return variable.isel(dict(zip(axes, used, strict=True)))
    subscripts = zip(*(variable[axis].values[place] for axis, place in zip(axes, places, strict=True)), strict=True)
    labels = np.array([f"{model_name(variable)}[{','.join(map(str, own))}]" for own in subscripts], object)
    coordinates = {axis: variable[axis] for axis in leading} | {str(axes[0]): labels}
    at: tuple[Any, ...] = (..., *places)
    return xr.DataArray(variable.values[at], coordinates, list(coordinates), variable.name, variable.attrs)


def on_cells(
    name: str, values: np.ndarray, kept: np.ndarray, labels: Mapping[tuple[str, int], Sequence[str]]
) -> xr.Dataset:
    """Values with the axes (chain, draw, kept cell), as `only_cells` lays out a variable shaped like `kept`."""
    import xarray as xr

    ((key, whole),) = make_fit({f"cells/{name}": kept[None, None]}, {}, labels=labels)["cells"].data_vars.items()
    model = only_cells(whole, kept)
    variable = xr.Variable(model.dims, values.reshape(values.shape[:2] + model.shape[2:]), model.attrs)
    return xr.Dataset({key: variable}, {axis: model[axis] for axis in model.dims[2:]})


def predicted_names(fit: Fit) -> set[str]:
    """The variables of `posterior_predictive`, by their names in the model."""
    return {model_name(x) for x in fit[PREDICTIVE].data_vars.values()}


def aligned(fit: Fit, relations: Relations, evidence: Mapping[str, np.ndarray]) -> Fit:
    """The fit with its replicates, and the data that they replicate, cut down to the cells with `evidence`.

    A variable that loses cells stays complete in `posterior_predictive_whole` and `observed_data_whole`.
    """
    import xarray as xr

    tree = as_tree(fit).copy()
    predicted = predicted_names(fit)
    partial = {name: kept for name, kept in evidence.items() if name in predicted and kept.any() and not kept.all()}
    for group in (PREDICTIVE, OBSERVED):
        if group not in tree.children:
            continue
        variables = dict(tree[group].to_dataset().data_vars)
        if group + WHOLE in tree.children:
            if group == OBSERVED:  # an earlier prediction cut it down, while the replicates are all new
                variables |= tree[group + WHOLE].to_dataset().data_vars
            del tree[group + WHOLE]
        whole = {key: x for key, x in variables.items() if model_name(x) in partial}
        variables |= {key: only_cells(x, partial[model_name(x)]) for key, x in whole.items()}
        typed = {key: x.copy(data=as_counts(relations, model_name(x), x.values)) for key, x in variables.items()}
        tree[group] = xr.Dataset(typed, attrs=tree[group].attrs)
        if whole:
            tree[group + WHOLE] = xr.Dataset(whole, attrs=tree[group].attrs)
    return from_tree(tree)


def observed_cells(fit: Fit, draws: Draws) -> np.ndarray:
    """Which cells of a posterior variable are data, with the axes (data set, cell)."""
    import pandas as pd

    shape, groups = draws.values.shape[2:], group_names(fit)
    found = (data_of(fit, group, draws.name) for group in (OBSERVED + WHOLE, OBSERVED) if group in groups)
    data = next((own for own in found if own is not None), None)
    if data is None or len(data.shape) != len(draws.shape):
        return np.zeros(shape, bool)
    # A selection may have cut the draws and not the data, so cells are matched by their coordinates.
    given = ~np.isnan(data.values.reshape(-1, *data.shape))
    sets = [(data.datasets, draws.datasets)] if data.datasets is not None else []
    axes = [*sets, *zip(data.coordinates, draws.coordinates, strict=True)]
    for axis, (held, wanted) in enumerate(axes, 1 - len(sets)):
        if wanted is None:
            return np.zeros(shape, bool)
        if not np.array_equal(held, wanted):
            if ((at := pd.Index(held).get_indexer(pd.Index(wanted))) < 0).any():
                return np.zeros(shape, bool)
            given = given.take(at, axis)
    return np.broadcast_to(given.reshape(len(given), -1), shape)
