"""The model as a prediction needs it: with new data, without its responses, and with only what the monitors need."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

import numpy as np

from jaxgibbs.compiler.calls import DistributionCall
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.plates import Plate
from jaxgibbs.compiler.relations import Relations
from jaxgibbs.io.data import Data
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Program, Relation, Stochastic, Variable
from jaxgibbs.library.supports import FIXED_SUM
from jaxgibbs.predict.as_fitted import as_fitted, with_fitted_copies
from jaxgibbs.predict.cases import Cases, Choice, Stake
from jaxgibbs.predict.design import Design
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.freezing import RANK_AMONG, Freezer
from jaxgibbs.predict.new_data import Arrays, NewData, run_data_block
from jaxgibbs.predict.rewriting import Lineage, Loops, only, rewritten, value_reads
from jaxgibbs.predict.summaries import Summaries
from jaxgibbs.predict.vector_functions import RESCALINGS


class PredictionModel:
    """`joint` has the `monitored` variables and their ancestors, with the `given` data and none for the `simulated`.

    `new_plates` are the plates whose things the fit has not seen. `data` is all that `joint` was compiled with.
    """

    def __init__(
        self,
        fitted: FittedModel,
        given: Data,
        simulated: Collection[str],
        monitored: Sequence[str],
        cases: Choice = None,
    ) -> None:
        self.fitted, self.simulated = fitted, set(simulated)
        self.new_plates: set[Plate] = set()
        self._given, self._monitored = given, monitored
        self._wanted = [
            *monitored,
            *(name for name in fitted.random if name in given.values and name not in self.simulated),
        ]
        library = fitted.compiled.library
        added = {function.name: function for function in (RANK_AMONG, *RESCALINGS.values())}
        self._library = replace(library, functions={**library.functions, **added})
        self._new: NewData | None = None
        if given.values or cases == "new":
            program, self.data = self._at_new_data(given, cases)
        else:
            program, constants = with_fitted_copies(fitted, self._pruned(fitted.program, {}))
            blank = {name: fitted.plain_data(name) for name in self.simulated & fitted.data.keys()}
            self.data = fitted.data | blank | constants
        self._program = program
        self.joint = FactorGraph(Relations(program.model, program.declarations, self.data, (), self._library))

    def above(self, names: Collection[str]) -> PredictionModel:
        """With only some variables and their ancestors, so without the evidence below them."""
        part, program = copy.copy(self), self._program
        needed = Lineage(program.model).ancestors(names)
        declared = [own for own in program.declarations if own.name in needed]
        part.joint = FactorGraph(Relations(only(program.model, needed), declared, self.data, (), self._library))
        return part

    @property
    def outline(self) -> Hashable:
        """All but the values of its data."""
        shapes = tuple((name, x.shape, np.isnan(x).tobytes()) for name, x in self.data.items())
        return repr((self._program.model, self._program.declarations)), shapes

    def batched_with(self, others: Sequence[PredictionModel]) -> FactorGraph:
        """The graph of a batch of this and of others that have its outline."""
        stacks = {name: np.stack([x, *(own.data[name] for own in others)]) for name, x in self.data.items()}
        varying = {name: x for name, x in stacks.items() if not np.array_equal(x[1:], x[:-1], equal_nan=True)}
        program = self._program
        return FactorGraph(Relations(program.model, program.declarations, self.data | varying, varying, self._library))

    @functools.cached_property
    def design(self) -> Design:
        return Design(self.fitted)

    def is_of_new_things(self, name: str) -> bool:
        return bool(self.new_plates) and not self.new_plates.isdisjoint(self.design.plates_of(name))

    def carried_over(self, name: str, old: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Values for the fitted cells of a variable, laid out in its new shape. New cells are NaN."""
        return self._new.carried_over(name, old, shape) if self._new else old.reshape(shape)

    def labelled(self) -> Data:
        """The fitted and the new data, without the fitted labels of cases that are gone."""
        data, axes = self.fitted.compiled.data, self.design.axes
        gone = self.new_plates.union(self._new.matches if self._new else ())
        indexes = {(name, k): x for (name, k), x in data.indexes.items() if gone.isdisjoint(axes(name)[k : k + 1])}
        return replace(data, indexes=indexes) | self._given

    def _pruned(self, program: Program, given: Arrays) -> Program:
        """What the prediction needs of a program. Its data block runs again if there is new data."""
        program = replace(program, model=rewritten(program.model, self._for_simulation))
        needed = Lineage(program.model).ancestors(self._wanted)
        block, values = Lineage(program.data), Lineage(program.data, shapes=False)
        # What the block drew stays unless its inputs change, and so does a response unless it has new values
        # or is scored.
        drawn = {r.target.name for r, _ in walk.relations(program.data) if isinstance(r, Stochastic)}
        unmade = {*given, *self.simulated, *(drawn - block.descendants(given))}
        unmade |= set(self.fitted.random).difference(values.descendants(given), self._monitored)
        read = block.ancestors(needed - unmade, stop=unmade)
        declared = tuple(own for own in program.declarations if own.name in needed | read)
        made = read - unmade if given else set()
        return replace(program, declarations=declared, data=only(program.data, made), model=only(program.model, needed))

    def _at_new_data(self, source: Data, choice: Choice) -> tuple[Program, dict[str, np.ndarray]]:
        fitted, design, given = self.fitted, self.design, source.values
        new = self._new = NewData(fitted, design, self._pruned(fitted.program, given), source)
        needed = Lineage(fitted.program.data + fitted.program.model).ancestors(self._wanted)
        summaries = Summaries(fitted, design, needed, given, self.simulated, new.changed)
        # A series that is made longer goes on from its observations.
        histories = {
            name
            for name in (self.simulated & fitted.data.keys()).difference(given, fitted.indicators)
            if fitted.reads_its_past(name) and not new.grown.isdisjoint(design.axes(name))
        }
        stakes = self._stakes(summaries, self.simulated - histories, new.given)
        self.new_plates = Cases(fitted, design, new, self.simulated).new_plates(choice, stakes)
        self.simulated -= {name for name in histories if not self.is_of_new_things(name)}

        kept = {plate: new.before[plate] for plate in new.grown} | dict.fromkeys(self.new_plates | new.reordered, 0)
        freezer, program = Freezer(design, summaries, kept), fitted.program
        program = replace(program, data=rewritten(program.data, freezer), model=rewritten(program.model, freezer))
        program, constants = with_fitted_copies(fitted, self._pruned(program, given))
        data = new.data_for(program) | constants
        made = run_data_block(program, data, self._library, fitted.compiled.seed)
        return program, data | {name: self._observations(name, new) for name in data if name in fitted.random} | made

    def _observations(self, name: str, new: NewData) -> np.ndarray:
        """The data of a variable with a distribution.

        If it is simulated, it keeps only the cells that have none, such as the first of an autoregression.
        """
        fitted = self.fitted
        if (given := new.given.get(name)) is None:
            old = fitted.plain_data(name) if name in self.simulated else fitted.data[name]
            return new.carried_over(name, np.nan * old if self.is_of_new_things(name) else old, new.shape_of(name))
        if name not in self.simulated:
            return given
        return np.where(np.isnan(new.carried_over(name, fitted.plain_data(name), given.shape)), np.nan, given)

    def _stakes(self, summaries: Summaries, simulated: Collection[str], given: Arrays) -> list[Stake]:
        """What the monitors need that the fit knows of its own cases and groups, and would not know of new ones."""
        fitted, design = self.fitted, self.design
        needed = Lineage(fitted.program.data + fitted.program.model, shapes=False).ancestors(self._monitored)
        stakes = []
        for name in (name for name in fitted.random if name in needed and name not in simulated):
            has_draws = fitted.informed[name].any() and (name not in given or np.isnan(given[name]).any())
            if has_draws or (name not in given and fitted.observed[name].any()):
                stakes.append(Stake(name, design.plates_of(name), fitted.arrays[name].statements[0].relation.span))
        return stakes + [Stake(e.span.text, {plate}, e.span) for plate, e in summaries.of_each(needed).items()]

    def _for_simulation(self, relation: Relation, loops: Loops) -> list[Relation]:
        """A simulated response is not censored. A multinomial whose size is its own total keeps the observed total."""
        name, fitted = relation.target.name, self.fitted
        if not isinstance(relation, Stochastic) or name not in self.simulated or relation.target not in self._laws:
            return [relation]
        laws, counters = self._laws[relation.target], [loop.counter for loop in loops]
        if any(law.censored for law in laws):
            return [replace(relation, bounds=None)]
        if laws[0].distribution.support != FIXED_SUM or self.is_of_new_things(name):
            return [relation]
        *others, size = relation.distribution.arguments
        if name in fitted.lineage.ancestors(v.name for v in value_reads([size]) if v.name in fitted.constants):
            size = as_fitted(size, counters)
        return [replace(relation, distribution=replace(relation.distribution, arguments=(*others, size)))]

    @functools.cached_property
    def _laws(self) -> dict[Variable, list[DistributionCall]]:
        found: dict[Variable, list[DistributionCall]] = defaultdict(list)
        for statement, laws in self.fitted.compiled.relations.laws.items():
            found[statement.relation.target] += [law for _, law in laws]
        return found
