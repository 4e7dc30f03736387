"""The data of a model or of a batch, as a fit holds them."""

from __future__ import annotations

import json

import numpy as np

from jaxgibbs.compiled.batch import Batch
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.ragged_sizes import extents_name
from jaxgibbs.engine.result import padded
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Stochastic
from jaxgibbs.results.observed import as_counts

LEVELS = "levels"  # the attribute of a batch's fit that has `batch_levels`


def batch_levels(batch: Batch) -> str:
    """The labels behind the codes in a batch's arrays, by variable, as JSON."""
    return json.dumps(batch.given.only(batch.batched).levels)


def data_groups(model: Compiled, batch: Batch | None) -> tuple[dict[str, np.ndarray], set[str]]:
    """The groups `observed_data` and `constant_data` as `make_fit` takes them, and the keys that are batched."""
    used = walk.names(model.program)
    groups, size = (batch.groups, batch.size) if batch else ([model], 1)
    holders: dict[str, list[tuple[Compiled, Array, np.ndarray]]] = {}
    for group in groups:
        for name, array in group.joint.arrays.items():
            if array.data is not None and name in used:
                holders.setdefault(name, []).append((group, array, array.data))
    found, batched = {}, set()
    notes = {name: batch.given.values[name] for name in batch.batched if name not in used} if batch else {}
    made = {relation.target.name for relation, _ in walk.relations(model.program.data)}
    for name, own in holders.items():
        group, array, data = own[0]
        observed = any(isinstance(s.relation, Stochastic) for _, array, _ in own for s in array.statements)
        key = f"{'observed' if observed else 'constant'}_data/{name}"
        if batch and name in batch.batched:
            values = batch.given.values[name]
            values = values.reshape(batch.size, *array.shape) if values[0].size == array.size else values
        elif batch and name in batch.given.values and name not in made:  # a padded group may have blanked its copy
            values = batch.given.values[name].reshape(array.shape)
        elif data.ndim > 1 or any(not np.array_equal(x, data, True) for _, _, x in own):  # from the data block
            values = padded([(g.numbers, _by_dataset(g, a, x)) for g, a, x in own], size, np.nan)
            if batch and not used.issuperset(batch.batched) and array.shape:  # its data sets may differ in size
                shapes = padded([(g.numbers, _extents(g, a)) for g, a, _ in own], size, 0)
                notes[extents_name(name)] = shapes
        else:
            values = data.reshape(array.shape)
        values.flags.writeable = False  # every fit shares it with the model
        found[key] = as_counts(group.relations, name, values) if observed else values
        if values.ndim > len(array.shape):
            batched.add(key)
    notes = {f"constant_data/{name}": x for name, x in notes.items()}
    return found | notes, batched | notes.keys()


def _extents(group: Compiled, array: Array) -> np.ndarray:
    """Each data set's own shape of an array."""
    return group.data.values.get(extents_name(array.name), np.tile(np.array(array.shape, float), (group.datasets, 1)))


def _by_dataset(group: Compiled, array: Array, data: np.ndarray) -> np.ndarray:
    """What the data block made, without the rows that padding repeats."""
    x = np.broadcast_to(data, (group.datasets, array.size)).reshape(-1, *array.shape)
    if extents_name(array.name) not in group.data.values:
        return x
    beyond = np.indices(array.shape) >= _extents(group, array).reshape(len(x), -1, *[1] * len(array.shape))
    return np.where(beyond.any(axis=1), np.nan, x)
