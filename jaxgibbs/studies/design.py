"""A design is the model with the sizes and covariates of one scenario. Replicates are simulated from it."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.plates import order_matters
from jaxgibbs.compiler.unread import unread_rows
from jaxgibbs.errors import DataError, ModelError, closest, warn
from jaxgibbs.io.coding import read_further
from jaxgibbs.io.data import Data, read_parts
from jaxgibbs.io.datasets import Sizes, with_sizes
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Program
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.forward import Forward
from jaxgibbs.predict.model import PredictionModel
from jaxgibbs.predict.rewriting import Lineage, only


class Design:
    """The `model` with the data in `source`. `given` is what that changed, with the sizes that it implies.

    `fitted` is the model to simulate from. Its `template` shows which variables are observed.
    """

    def __init__(self, model: FittedModel, sizes: Sizes, source: Any) -> None:
        first, program = model.compiled, model.compiled.program
        used = walk.names(program)
        parts = list(read_parts(source, used))
        for name in (
            name for part in parts if not part.table for name in part.values if name.partition("[")[0] not in used
        ):
            remedy = f"Did you mean {near}?" if (near := closest(name, used)) else "Leave it out."
            raise DataError(f"the study's data has {name}, which the model does not use", None, remedy)
        given = read_further(program, first.data, with_sizes(program, first.data, parts), refit=True).only(used)
        self.given, resized = given.values, _resized(model, sizes, given.values)
        self.compiled = first
        if given.values:
            data = first.data | given | Data(resized, {n: x for n, x in first.data.levels.items() if n in resized})
            self.compiled = Compiled(program, data, first.library, first.plain, seed=first.seed)
            for text in unread_rows(program, self.compiled.relations):
                warn(text)
        own = FittedModel(self.compiled) if given.values else model
        self.template = model if resized.keys() & set(model.random) else own
        self.fitted, self.covariates = _drawing_the_data_block(own)

    def simulate(
        self, names: Sequence[str], truths: Sequence[Mapping[str, np.ndarray]], count: int, seed: int
    ) -> list[dict[str, np.ndarray]]:
        """For each truth, `count` draws of the variables. Truths that fix the same cells share one compilation."""
        with building():
            joint = PredictionModel(self.fitted, Data(), self.fitted.random, names).joint
        kinds: dict[tuple[tuple[str, bytes], ...], list[int]] = {}
        for k, truth in enumerate(truths):
            kinds.setdefault(tuple((name, np.isnan(x).tobytes()) for name, x in sorted(truth.items())), []).append(k)
        found: dict[int, dict[str, np.ndarray]] = {}
        for offset, alike in enumerate(kinds.values()):
            held = truths[alike[0]]

            def locate(array: Array, cells: np.ndarray, held: Mapping[str, np.ndarray] = held) -> np.ndarray:
                return (
                    np.where(np.isnan(held[array.name][cells]), -1, cells)
                    if array.name in held
                    else np.full(cells.size, -1)
                )

            with building():
                forward = Forward(joint, names, locate)
            stored = {name: np.repeat([truths[k][name] for k in alike], count, axis=0) for name in held}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* is NaN in ")  # those replicates are counted as failed
                drawn = forward.run(stored, (len(alike), count), seed + offset)
            found |= {k: {name: x[at].astype(float) for name, x in drawn.items()} for at, k in enumerate(alike)}
        return [found[k] for k in range(len(truths))]


def _resized(model: FittedModel, sizes: Sizes, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The model's arrays along the loops whose length changes: observations become NA, and constants repeat."""
    old, found = model.compiled.data.values, dict[str, np.ndarray]()
    changes = [
        (sizes.axes(size), old[size].max(), given[size].max()) for size in sizes.of if size in given and size in old
    ]
    for name in given.keys() & old.keys():  # a loop may also run to the length of an array
        lengths = enumerate(zip(old[name].shape, given[name].shape, strict=False))
        changes += [(sizes.plates.of_axis(name, k).axes, before, after) for k, (before, after) in lengths]
    for axes, before, after in changes:
        for name, axis in (
            axis for axis in axes if after >= 1 and after != before and axis[0] in old.keys() - given.keys()
        ):
            if old[name].shape[axis : axis + 1] != (before,):
                continue
            x = found.get(name, model.plain_data(name) if name in model.random else old[name])
            if name not in model.random and order_matters(x, axis):
                problem = f"{name} has {before:.0f} values along an axis for which a design needs {after:.0f}"
                remedy = f'Give it for each design, as in data=[{{"{name}": ...}}, ...], or draw it in a data block.'
                raise DataError(problem, None, remedy)
            found[name] = x.take(np.minimum(np.arange(int(after)), x.shape[axis] - 1), axis)
    return found


def _drawing_the_data_block(fitted: FittedModel) -> tuple[FittedModel, list[str]]:
    """The model in which the covariates that its data block draws are random, and their names.

    What the block computes is data there, and a response that it makes is left to the model's own relation.
    """
    compiled = fitted.compiled
    program = compiled.program
    if not program.data:
        return fitted, []
    drawn = set(walk.stochastic_names(program.data)).difference(fitted.random)
    lineage, defined = Lineage(program.data), {r.target.name for r, _ in walk.relations(program.model)}
    read = Lineage(program.model).ancestors(defined) - defined
    moved = lineage.descendants(drawn) & lineage.ancestors(read) - defined
    if stale := sorted(lineage.ancestors(moved) & defined):
        raise ModelError(
            f"the data block draws covariates that depend on {stale[0]}", None, "Draw them in the model block."
        )
    values = {name: x for name, x in fitted.data.items() if name not in moved}
    whole = replace(program, data=(), model=(*only(program.data, moved), *program.model))
    return FittedModel(Compiled(whole, replace(compiled.data, values=values), compiled.library)), sorted(moved & read)


def analysis_program(program: Program, simulated: Collection[str]) -> Program:
    """The program that fits a replicate. Its data block keeps only what it computes from the simulated variables."""
    again = Lineage(program.data).descendants(simulated).difference(simulated, walk.stochastic_names(program.data))
    return replace(program, data=only(program.data, again))
