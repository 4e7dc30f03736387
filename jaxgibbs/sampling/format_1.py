"""Where one text and its data meant another model to the release that wrote format 1 than they mean today.

A run of that format must go on with the model that it was begun with, or not at all.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgibbs.compiled.batch import Batch, split_batch
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler.build import compile_relations
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.scope import BadDatasets
from jaxgibbs.compiler.unread import modelled_cells
from jaxgibbs.errors import ModelError
from jaxgibbs.io.coding import read_further
from jaxgibbs.io.data import Data
from jaxgibbs.language import walk

# In format 1 a data block drew for a whole batch from one stream. What continues such a run stores this key as true.
ONE_STREAM = "one_stream"


def check_meaning(model: Compiled, batch: Batch | None, stored: Mapping[str, Any], what: str) -> None:
    """Refuses a run of format 1 that cannot be of this model. `stored` is its header, or its snapshot's metadata."""
    if stored.get("version") != 1:
        return
    if model.program.reading:
        span = model.program.ambiguous[0].span if model.program.ambiguous else None
        part = "this range" if span else "the text"
        problem = f"{what} is from an earlier version, which read {part} as JAGS does, but the model does not"
        remedy = 'To go on with that run, give dialect="jags". If the other dialect is meant, sample afresh.'
        raise ModelError(problem, span, remedy)
    if model.seed is not None and walk.stochastic_names(model.program.data):
        problem = f"{what} is from an earlier version, whose data block had no seed, so it is of other data"
        raise ModelError(problem, None, "To go on with that run, build the Model without seed.")
    # It gave a batch the codes of the model's own labels, as today.
    in_batch = batch.given.rearranged - model.data.levels.keys() if batch else set()
    if names := ", ".join(sorted(model.data.rearranged | in_batch)):
        problem = f"{what} is from an earlier version, which coded or ordered {names} otherwise, so it is of other data"
        remedy = "That version coded each column alone and ignored row labels. Sample afresh, unless that was meant: "
        raise ModelError(problem, None, remedy + "then give the same numbers as it used, without labels.")


def has_one_stream(model: Compiled, stored: Mapping[str, Any]) -> bool:
    """Whether a stored batch has data that its data block would not draw today."""
    return bool(stored.get(ONE_STREAM, stored.get("version") == 1) and walk.stochastic_names(model.program.data))


def split_with_one_stream(
    model: Compiled, data: Any, prepare: Callable[[Compiled], object], held: Mapping[str, np.ndarray] | None = None
) -> Batch:
    """As `split_batch`, with the data block's draws of format 1. They are made again, unless a fit has `held` them.

    They join the batch as data, which leaves the block nothing to draw.
    """
    batch = read_further(model.program, model.data, data, batch=True)
    given, names = model.data | batch, tuple(batch.values)
    size, drawn = len(batch.values[names[0]]), {}
    for name, (array, cells) in _drawn_arrays(model, given, names).items():
        assert array.data is not None
        values = held[name] if held and name in held and held[name].size == array.data.size else array.data
        values = np.broadcast_to(np.where(cells, values.reshape(-1, array.size), np.nan), (size, array.size))
        drawn[name] = values.reshape(size, *array.shape)
    others = Data(batch.values, batch.levels).only(batch.values.keys() - drawn.keys())
    return replace(split_batch(model, others | Data(drawn), prepare), given=given, batched=names)


def _drawn_arrays(model: Compiled, given: Data, batched: tuple[str, ...]) -> dict[str, tuple[Array, np.ndarray]]:
    """Each variable that has a `~` in the data block, as one stream draws it, and which of its cells have the `~`."""
    defined = {relation.target.name for relation, _ in walk.relations(model.program.data)}
    declared = tuple(variable for variable in model.program.declarations if variable.name in defined)
    block, values = replace(model.program, declarations=declared, model=()), dict(given.values)
    invalid = np.zeros(len(values[batched[0]]), bool)
    while True:
        try:
            with building():
                made = compile_relations(block, values, batched, model.library).arrays
                laid = compile_relations(replace(block, data=(), model=block.data), values, batched, model.library)
            return {name: (made[name], modelled_cells(laid.arrays[name])) for name in walk.stochastic_names(block.data)}
        except BadDatasets as bad:
            if invalid[list(bad.errors)].all():
                raise
            invalid[list(bad.errors)] = True
            # A valid data set stands in for each, since the place of a data set decides its part of the stream.
            rows = np.where(invalid, invalid.argmin(), np.arange(invalid.size))
            values |= {name: values[name][rows] for name in batched}
