"""The parts that the variables of a fitted model play: responses, latent nodes and constants."""

from __future__ import annotations

import functools

import numpy as np

from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.calls import CONSTRAINT
from jaxgibbs.compiler.layout import DATA
from jaxgibbs.compiler.roles import Role
from jaxgibbs.compiler.unread import modelled_cells
from jaxgibbs.graph import algebra as g
from jaxgibbs.library.records import Function
from jaxgibbs.library.registry import FUNCTIONS
from jaxgibbs.library.supports import INDICATOR
from jaxgibbs.predict.pairs import with_pairs_inlined
from jaxgibbs.predict.rewriting import Lineage


class FittedModel:
    """A compiled model, as a prediction sees it.

    The `responses` are the last of the variables with evidence: an observed covariate with a distribution is not one.
    The `indicators` are observed `dinterval`, `dround` and `dsum` nodes. `data` includes what a data block made.
    """

    def __init__(self, compiled: Compiled) -> None:
        self.compiled, self.program, self.joint = compiled, with_pairs_inlined(compiled.program), compiled.joint
        self.arrays = self.joint.arrays
        self.lineage = Lineage(self.program.model)
        self.data = {name: a.data.reshape(a.shape) for name, a in self.arrays.items() if a.data is not None}
        self.random = list(dict.fromkeys(statement.array.name for statement in compiled.relations.leaves))
        self.indicators: list[str] = []
        # Cell by cell: the evidence, the unknowns that it informs, and the unknowns with no data below them.
        self.observed, self.informed, self.uninformed = (
            {name: np.zeros(self.arrays[name].size, bool) for name in self.random} for _ in range(3)
        )
        evidence = []
        for group in self.joint.groups:
            name, cells = group.site.statement.array.name, group.site.cells[:, group.at].ravel()
            (self.uninformed if group.role == Role.FORWARD else self.informed)[name][cells] = group.unknown
            self.observed[name][cells] = group.role not in (Role.FORWARD, Role.FREE)
            if group.site.law.distribution.support == INDICATOR:
                self.indicators.append(name)
            elif group.role not in (Role.FORWARD, Role.FREE) and group.site.law.distribution is not CONSTRAINT:
                evidence.append(name)
        by_value = Lineage(self.program.model, shapes=False, bounds=True)  # `1:length(y)` makes y no covariate
        last = by_value.last(list(dict.fromkeys(evidence if evidence or self.indicators else self.random)))
        # An indicator is the response itself where what it censors is never seen.
        seen = [name for name in last if self.arrays[name].ever_given.any()]
        self.responses = last + [n for n in dict.fromkeys(self.indicators) if by_value.ancestors([n]).isdisjoint(seen)]

    @functools.cached_property
    def constants(self) -> set[str]:
        """The variables that follow from the data alone."""
        values = self.compiled.relations.values
        return {
            name
            for name, array in self.arrays.items()
            if all(not values[s].leaves if s in values else array.always_given[s.cells].all() for s in array.statements)
        }

    def constant(self, name: str) -> np.ndarray:
        array = self.arrays[name]
        return g.value_of(self.joint.value(array)).reshape(array.shape)

    def shape(self, name: str) -> tuple[int, ...]:
        """A variable that only an empty loop defines has none."""
        return self.arrays[name].shape if name in self.arrays else ()

    def own_array_function(self, name: str) -> Function | None:
        """The user's function of that name, if it takes an array."""
        function = None if name in FUNCTIONS else self.compiled.library.functions.get(name)
        return function if function and any(function.ranks) else None

    def plain_data(self, name: str) -> np.ndarray:
        """The data of a variable in the cells that have no distribution, such as the first of an autoregression."""
        array = self.arrays[name]
        flat = np.where(array.source == DATA, np.nan if array.data is None else array.data, np.nan)
        for statement in array.statements:
            flat[statement.cells] = np.nan
        return flat.reshape(array.shape)

    def observations(self, name: str) -> np.ndarray:
        """A variable's data in the cells that have a distribution, with NaN where it has none."""
        if (array := self.arrays.get(name)) is None or array.data is None:
            return np.zeros(0)
        return array.data[modelled_cells(array)]

    def is_revealed_state(self, name: str) -> bool:
        """Whether it is a discrete state that is known only where the responses show it, as that of an animal seen.

        Its known cells belong to these responses, so neither a replicate nor a fold that lacks them may have them.
        """
        missing = np.isnan(x := self.observations(name))
        if name in self.responses or name in self.indicators or not missing.any() or missing.all():
            return False
        laws = [law for own in self.arrays[name].statements for _, law in self.compiled.relations.laws.get(own, ())]
        discrete = all(law.distribution.values.whole for law in laws)
        return discrete and (np.unique(x[~missing]).size == 1 or self.reads_its_past(name))

    def reads_its_past(self, name: str) -> bool:
        """Whether some cells of a variable are ancestors of others, as in an autoregression."""
        lineage = Lineage(self.program.model, shapes=False)
        return name in lineage.ancestors(lineage.parents[name])
