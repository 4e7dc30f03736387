"""Arrays of draws to what the installed ArviZ works on, and back."""

from __future__ import annotations

import functools
import importlib.metadata
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.errors import ModelError, closest

if TYPE_CHECKING:
    import xarray as xr

Fit = Any  # xarray.DataTree, or arviz.InferenceData under ArviZ 0.x

_NONE: Mapping[Any, Any] = MappingProxyType({})
_MODEL_NAME = "model_name"  # the attribute of a variable that had to be renamed

SUMMARY = "posterior_summary"  # the group that takes the place of the draws in summary-only mode
FAILURES = "failures"


def make_fit(
    arrays: Mapping[str, np.ndarray],
    attrs: Mapping[str, str | int | float],
    *,
    batch: bool = False,
    labels: Mapping[tuple[str, int], Sequence[Any]] = _NONE,
    constant_labels: Mapping[tuple[str, int], Sequence[str]] | None = None,
    constants: Mapping[str, np.ndarray] = _NONE,
    batched: Collection[str] = (),
    leading: Mapping[str, Sequence[Any]] | None = None,
    others: Mapping[str, xr.Dataset] = _NONE,
    datasets: Sequence[Any] = (),
) -> Fit:
    """A fit that holds the arrays, without copying them.

    Keys are "group/variable". `arrays` have the axes (chain, draw, [dataset,] *shape), or those of `leading`, with
    their labels, before the shape. `constants` have their own shape only, after a dataset axis if their key is in
    `batched`. `labels[variable, k]` names the cells along axis k of the shape, counted from 0, and for the constants
    `constant_labels` may differ. A variable that has the name of a dimension gets a trailing `_`. `others` are further
    groups, ready made. `datasets` labels the data sets, which are otherwise counted.
    """
    import xarray as xr

    leading = leading or dict.fromkeys(("chain", "draw", "dataset") if batch else ("chain", "draw"), ())
    groups: dict[str, dict[str, tuple[Mapping[str, Sequence[Any]], np.ndarray]]] = {}
    for key, array in (*arrays.items(), *constants.items()):
        group, _, name = key.partition("/")
        axes = leading if key in arrays else {"dataset": ()} if key in batched else {}
        axes = {**axes, "dataset": datasets} if datasets and "dataset" in axes else axes
        groups.setdefault(group, {})[name] = axes, np.asarray(array)
    # netCDF has no Boolean or empty attributes, and no integers beyond 64 bits.
    stored = {key: _storable(value) for key, value in attrs.items() if value is not None}
    order = sorted(groups, key=lambda group: group != "posterior")
    named = {key.partition("/")[0]: constant_labels for key in constants if constant_labels is not None}
    made = {g: _dataset(groups[g], named.get(g, labels), {} if i else stored) for i, g in enumerate(order)}
    made.update(others)
    if arviz := _old_arviz():
        return arviz.InferenceData(attrs=stored, **made)
    return xr.DataTree(xr.Dataset(attrs=stored), {group: xr.DataTree(ds) for group, ds in made.items()})


def failures(fit: Fit) -> dict[Any, str]:
    """Why data sets of a batch have no results, by their place on the `dataset` axis: a label, or a number from 1."""
    if FAILURES not in group_names(fit):
        return {}
    messages = fit[FAILURES]["message"]
    return dict(zip(messages["failed"].values.tolist(), messages.values.tolist(), strict=True))


def as_tree(fit: Fit) -> xr.DataTree:
    """A fit as a DataTree, whichever ArviZ made it. The arrays are shared."""
    import xarray as xr

    if isinstance(fit, xr.DataTree):
        return fit
    if not hasattr(fit, "to_datatree"):
        raise ModelError(f"expected a fit but got {type(fit).__name__}", remedy="Pass what sample() or load() returns.")
    return fit.to_datatree()


def from_tree(tree: xr.DataTree) -> Fit:
    """A DataTree as the installed ArviZ wants it."""
    arviz = _old_arviz()
    return arviz.InferenceData.from_datatree(tree) if arviz else tree


def group_names(fit: Fit) -> list[str]:
    # InferenceData is read in place: building a tree takes longer than checking a small fit.
    return list(fit.groups() if hasattr(fit, "to_datatree") else as_tree(fit).children)


@dataclass(frozen=True)
class Draws:
    """One variable of a fit, with the axes (chain, draw, dataset, cell). A single fit has one data set."""

    name: str
    values: np.ndarray
    shape: tuple[int, ...]
    coordinates: tuple[np.ndarray, ...]
    datasets: np.ndarray | None

    def node(self, cell: int) -> str:
        """A cell as the model would write it, such as `x[1,2]` or `u[Lake George]`."""
        index = np.unravel_index(cell, self.shape) if self.shape else ()
        subscripts = ",".join(str(labels[i]) for labels, i in zip(self.coordinates, index, strict=True))
        return f"{self.name}[{subscripts}]" if self.shape else self.name


def draws_of(fit: Fit, variables: str | Sequence[str] | None = None, group: str | None = None) -> Iterator[Draws]:
    """The variables of a group, by their names in the model. The default is the posterior, or else the first group."""
    names = group_names(fit)
    if group is None and "posterior" not in names:
        group = next((name for name in names if name != "sample_stats" and "draw" in fit[name].dims), None)
    group = group or "posterior"
    if group not in names:
        remedy = (
            "Sample without summary_only." if SUMMARY in names else f"Its groups are: {', '.join(names) or 'none'}."
        )
        raise ModelError(f"the fit has no {group} draws", remedy=remedy)
    return _variables(fit[group], variables, ("chain", "draw"))


def statistics_of(fit: Fit, variables: str | Sequence[str] | None = None, group: str = SUMMARY) -> Iterator[Draws]:
    """The variables of a summary-only fit, with the axes (1, statistic, dataset, cell)."""
    return _variables(fit[group], variables, ("statistic",))


def data_of(fit: Fit, group: str, name: str) -> Draws | None:
    """A variable of a group of data, with the axes (1, 1, dataset, cell), if the group has it."""
    held = fit[group].variables
    if any(held[key].attrs.get(_MODEL_NAME, key) == name for key in fit[group].data_vars):
        return next(_variables(fit[group], name, ()))
    return None


def model_name(variable: xr.DataArray) -> str:
    """What the model calls a variable of a fit."""
    return str(variable.attrs.get(_MODEL_NAME, variable.name))


def _variables(dataset: Any, variables: str | Sequence[str] | None, first: tuple[str, ...]) -> Iterator[Draws]:
    stored = dataset.variables
    known = {str(stored[key].attrs.get(_MODEL_NAME, key)): stored[key] for key in dataset.data_vars}
    for name in known if variables is None else [variables] if isinstance(variables, str) else variables:
        if name not in known:
            near = closest(name, known)
            remedy = f"Did you mean {near}?" if near else f"It has {', '.join(known)}. Name others in monitor."
            raise ModelError(f"the fit has no variable {name}", remedy=remedy)
        variable = known[name]
        if not set(first) <= set(variable.dims):
            remedy = f"Select with lists: {first[0]}=[...]."
            raise ModelError(f"{name} has no {' and '.join(first)} dimensions", remedy=remedy)
        batch = "dataset" in variable.dims
        leading = (*first, "dataset") if batch else first
        if variable.dims[: len(leading)] != leading:
            variable = variable.transpose(*leading, ...)
        sizes = list(variable.sizes.items())[len(first) :]
        axes = [stored[dim].values if dim in stored else np.arange(1, n + 1) for dim, n in sizes]
        shape, datasets = variable.shape[len(leading) :], axes.pop(0) if batch else None
        flat = (*(1, 1, *variable.shape[: len(first)])[-2:], 1 if datasets is None else len(datasets), math.prod(shape))
        yield Draws(name, variable.values.reshape(flat), shape, tuple(axes), datasets)


@functools.cache
def _old_arviz() -> Any:
    """The arviz module if it is version 0.x, whose functions refuse a DataTree. Later versions are not imported."""
    try:
        if not importlib.metadata.version("arviz").startswith("0."):
            return None
    except importlib.metadata.PackageNotFoundError:  # a cluster's nodes need only xarray
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # its announcement of version 1
        return importlib.import_module("arviz")


def _storable(value: str | int | float) -> str | int | float:
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else str(value)
    return value


@functools.lru_cache(maxsize=1024)
def _coordinate(dimension: str, size: int, text: tuple[Any, ...]) -> tuple[Any, xr.Variable]:
    """An index and its variable. They are reused, as making them is most of what a small fit costs."""
    import pandas as pd
    import xarray as xr

    labels = pd.RangeIndex(1, size + 1)
    if len(text) == size > 0:
        labels = pd.Index(text, dtype=object if isinstance(text[0], str) else None)
    index = xr.indexes.PandasIndex(labels, dimension)
    return index, index.create_variables()[dimension]


def _dataset(
    variables: Mapping[str, tuple[Mapping[str, Sequence[Any]], np.ndarray]],
    labels: Mapping[tuple[str, int], Sequence[str]],
    attrs: Mapping[str, Any],
) -> xr.Dataset:
    import xarray as xr

    indexes, coordinates, dimensions = {}, {}, {}
    for name, (leading, array) in variables.items():
        axes = {**leading, **{f"{name}_dim_{k}": labels.get((name, k), ()) for k in range(array.ndim - len(leading))}}
        dimensions[name] = tuple(axes)
        for (dimension, text), size in zip(axes.items(), array.shape, strict=True):
            indexes[dimension], coordinates[dimension] = _coordinate(dimension, size, tuple(text))
    contents = {}
    for name, (_, array) in variables.items():
        key = name
        while key in coordinates or (key != name and key in variables):
            key += "_"
        contents[key] = xr.Variable(dimensions[name], array, {_MODEL_NAME: name} if key != name else None)
    return xr.Dataset(contents, xr.Coordinates(coordinates, indexes), attrs)
