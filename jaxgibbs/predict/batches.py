"""Predictions and scores from the fit of a batch. Each data set gets what its own fit would give."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.compiled.data_groups import LEVELS
from jaxgibbs.compiled.draws import ESTIMATE, checked_seed, read_draws, sources_of, with_groups
from jaxgibbs.compiled.matching import check_fit
from jaxgibbs.compiled.model import Compiled, building, canonical_bytes
from jaxgibbs.compiler import masking
from jaxgibbs.compiler.labels import Labels
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.plates import Axis
from jaxgibbs.compiler.ragged_sizes import extents_name
from jaxgibbs.compiler.scope import UnlikeDatasets
from jaxgibbs.engine.result import padded
from jaxgibbs.errors import DataError, ModelError, warn
from jaxgibbs.io.cells import Coded
from jaxgibbs.io.datasets import DATASET, by_dataset, own_levels_name
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Deterministic
from jaxgibbs.predict.cases import Choice, check_choice
from jaxgibbs.predict.deviance import DIC, Deviances
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.forward import Forward
from jaxgibbs.predict.points import SEVERAL, Heads, Points, points_of, trick_note
from jaxgibbs.predict.predictive import PURPOSE, Monitor, Prediction
from jaxgibbs.predict.rewriting import right_side, value_reads
from jaxgibbs.predict.scores import LOG_LIKELIHOOD, break_ties, require_room, score_attributes, scoring
from jaxgibbs.predict.steps import draw
from jaxgibbs.results.fit import Fit, draws_of, group_names, make_fit, model_name

if TYPE_CHECKING:
    import pandas as pd

_HELD, _MOST_TASKS = 10**7, 250  # cells and predictions whose graphs are kept at once
_TOTALS = "dic mean_deviance penalty plug_in_dic plug_in_penalty fitted_dic fitted_penalty residual_deviance"


class FittedBatch:
    """The data sets that a fit holds, in groups that share a graph. A data set goes by its position in the fit.

    Without `pad`, every group has the model's own program, as a prediction needs.
    """

    def __init__(self, compiled: Compiled, fit: Fit, pad: bool = True) -> None:
        self._compiled, sizes = compiled, fit["posterior"].sizes
        self.lead, self.size = (sizes["chain"], sizes["draw"]), sizes["dataset"]
        self.count, self.index = self.lead[0] * self.lead[1], fit["posterior"].indexes["dataset"]
        self._draws = {draws.name: draws for draws in draws_of(fit, group="posterior")}
        self._attrs = {key: x for key, x in fit["posterior"].attrs.items() if key == ESTIMATE}
        # A data set that failed, or that an interruption left out, has NaN throughout.
        self._failed = np.all([np.isnan(own.values[0, 0]).all(axis=1) for own in self._draws.values()], axis=0)
        groups = [fit[group] for group in ("constant_data", "observed_data") if group in group_names(fit)]
        held = {model_name(x): x for group in groups for x in group.data_vars.values()}
        made = {r.target.name for r, _ in walk.relations(compiled.program.data) if isinstance(r, Deterministic)}
        made |= {*map(extents_name, made), DATASET}
        own = {name: x for name, x in held.items() if "dataset" in x.dims and name not in made}
        if not own:
            remedy = "Use what sample_batch or optimize_batch returns, with its data groups."
            raise ModelError("the fit does not hold the data of its batch", None, remedy)
        self._check(fit, {name: x.values for name, x in held.items() if "dataset" not in x.dims}, own)
        data = {name: x.sel(dataset=self.index).values.astype(float) for name, x in own.items()}
        self._levels: dict[str, list[str]] = json.loads(fit["posterior"].attrs.get(LEVELS, "{}"))
        self._own_codes = {name: data[own_levels_name(name)] for name in data if own_levels_name(name) in data}
        coded = {name: self._coded(name, x) for name, x in data.items() if name not in self._own_codes}
        self.groups = split_batch(compiled, data | coded, pad=pad).groups

    def _check(self, fit: Fit, shared: Mapping[str, np.ndarray], batched: Collection[str]) -> None:
        """The model and the data that the data sets share must be those of the fit."""
        given = self._compiled.data.values
        text = fit["posterior"].attrs.get("model", self._compiled.program.source.text)
        if text != self._compiled.program.source.text:
            arrays = {f"constant_data/{name}": x for name, x in given.items()}
            stand_in = make_fit({"posterior/x": np.zeros((1, 1))}, {"model": text}, constants=arrays)
            check_fit(self._compiled, stand_in, "predict")
        for name in (name for name in given if name in shared and name not in batched):
            ours, theirs = given[name].ravel(), shared[name].ravel()
            if ours.size != theirs.size or not np.allclose(ours, theirs, 0, 1e-8, equal_nan=True):
                remedy = "Use the model that made the fit, and pass new data to the call."
                raise ModelError(f"the fit was made with other data for {name}", None, remedy)

    def _coded(self, name: str, values: np.ndarray) -> np.ndarray | Coded:
        """Text as the batch coded it. A fit that does not record its labels has those of the model."""
        if name in self._levels:
            return Coded(values, tuple(self._levels[name]))
        if (levels := self._compiled.data.levels.get(name)) is None:
            return values
        return Coded(values, (*levels, *map("{:09}".format, range(len(levels) + 1, int(np.nanmax(values)) + 1))))

    def own_levels(self, number: int) -> dict[str, tuple[str, ...]]:
        """The labels of a data set, for the variables in which it has codes of its own."""
        rows = {name: x[number][~np.isnan(x[number])].astype(int) for name, x in self._own_codes.items()}
        return {n: tuple(self._levels[own_levels_name(n)][k - 1] for k in row) for n, row in rows.items() if row.size}

    def members(self, group: Compiled) -> list[tuple[int, int]]:
        """The data sets of a group that have draws: the position of each in the group, and in the fit."""
        return [(k, number) for k, number in enumerate(group.numbers.tolist()) if not self._failed[number]]

    def _stored(self, array: Array, numbers: Sequence[int]) -> np.ndarray:
        """With the axes (chain, draw, data set, *shape), without what the fit has only for larger data sets."""
        draws = self._draws[array.name]
        values = draws.values[:, :, numbers].reshape(*self.lead, len(numbers), *draws.shape)
        corner = (*[slice(None)] * 3, *map(slice, array.shape))
        return values[corner] if len(draws.shape) == len(array.shape) else values

    def read(self, points: Points, number: int) -> dict[str, np.ndarray]:
        """The draws that some points read, with a valid value in the cells of padding."""
        arrays = {a.name: self._stored(a, [number])[:, :, 0] for a in points.arrays if a.name in self._draws}
        if any(a.name not in arrays or arrays[a.name].shape[2:] != a.shape for a in points.arrays):
            read_draws(make_fit({"posterior/": np.zeros(self.lead)} | _posterior(arrays), {}), points.arrays, "this")
        fill = {latent.name: masking.inside(latent.leaf.range) for latent in points.latents}
        return {name: np.where(np.isnan(x), fill[name], x).reshape(self.count, -1) for name, x in arrays.items()}

    def alone(self, group: Compiled, k: int) -> Compiled:
        """The model of one data set of a group. Its padding has the valid values that the batch gave it."""
        values, arrays = dict(group.data.values), group.joint.arrays
        for name in group.batched:
            filled = arrays[name].data if name in arrays else None
            values[name] = values[name][k] if filled is None else filled[k].reshape(values[name].shape[1:])
        indexes = {axis: index for axis, index in group.data.indexes.items() if axis[1] >= 0}
        levels = group.data.levels | self.own_levels(int(group.numbers[k]))
        data = replace(group.data, values=values, levels=levels, indexes=indexes, faults={}, origin=None)
        return Compiled(group.program, data, group.library, seed=group.seed)

    def as_one_fit(self, model: Compiled, numbers: Sequence[int]) -> Fit:
        """The draws of some data sets, as more draws of the first."""
        random = dict.fromkeys(s.array for s in model.relations.leaves if s.array.name in self._draws)
        arrays = {array.name: self._stored(array, numbers) for array in random}
        arrays = {name: x.reshape(self.lead[0], -1, *x.shape[3:]) for name, x in arrays.items()}
        return make_fit(_posterior(arrays or {"": np.zeros((self.lead[0], self.lead[1] * len(numbers)))}), self._attrs)


def _posterior(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"posterior/{name}": x for name, x in arrays.items()}


class _Further:
    """New data for a batch: the same for all, with arrays that have a data-set axis, or some data sets' own."""

    def __init__(self, compiled: Compiled, batch: FittedBatch, data: Any, by: str | None) -> None:
        self.data, self._batch, self._stacked = data, batch, dict[str, np.ndarray]()
        if data is None and by is not None:
            raise ModelError(f"by names the column {by} of the new data, but there is none", None, "Leave by out.")
        self._each = None if data is None else by_dataset(compiled.program, compiled.data, data, by, list(batch.index))
        for name, value in data.items() if isinstance(data, Mapping) and self._each is None else ():
            array = batch.groups[0].joint.arrays.get(name)
            stacked = array and isinstance(value, np.ndarray | list | tuple) and np.ndim(value) == len(array.shape) + 1
            if stacked and len(value) == batch.size:
                self._stacked[name] = np.asarray(value)
        if not any(self.members(group) for group in batch.groups):
            raise ModelError("none of these data sets has a result", None, "They failed, or have no estimate.")

    def members(self, group: Compiled) -> list[tuple[int, int]]:
        """As those of the batch, without the data sets that the new data leaves out."""
        return [(k, number) for k, number in self._batch.members(group) if self._each is None or number in self._each]

    def of(self, number: int) -> Any:
        if self._each is not None:
            return self._each[number]
        return {**self.data, **{name: x[number] for name, x in self._stacked.items()}} if self._stacked else self.data

    def key(self, number: int) -> Hashable:
        """Data sets that have the same key have the same new data, and code its text alike."""
        if self._each is not None:
            return number
        return repr([self._batch.own_levels(number), *(x[number].tolist() for x in self._stacked.values())])

    @contextlib.contextmanager
    def blaming(self, number: int) -> Iterator[None]:
        """Names the data set in an error about its new data."""
        try:
            yield
        except DataError as error:
            raise DataError(
                f"data set {self._batch.index[number]}: {error.problem}", error.span, error.remedy
            ) from None


def _alike(group: Compiled, further: _Further) -> Iterable[list[tuple[int, int]]]:
    """Data sets that differ only in responses which nothing reads have the same model for a prediction."""
    program, data = group.program, further.data
    sides = (part for relation, _ in walk.relations(program.data + program.model) for part in right_side(relation))
    read = {variable.name for variable in value_reads(sides)}
    unread = {statement.array.name for statement in group.relations.leaves} - read
    unread -= set(data) if isinstance(data, Mapping) else unread if data is not None else set()
    found: dict[Hashable, list[tuple[int, int]]] = {}
    for k, number in further.members(group):
        fitted = {name: group.data.values[name][k] for name in group.batched}
        parts = [np.isnan(x).tobytes() if name in unread else bytes(canonical_bytes(x)) for name, x in fitted.items()]
        found.setdefault((*parts, further.key(number)), []).append((k, number))
    return found.values()


class _Task(NamedTuple):
    """A prediction for some data sets, with their positions in their group and in the fit."""

    prediction: Prediction
    group: Compiled
    positions: np.ndarray
    numbers: np.ndarray


def _families(batch: FittedBatch, further: _Further, monitor: Monitor, cases: Choice) -> Iterator[list[_Task]]:
    """Predictions that differ only in the values of their data, a limited number at a time."""
    for group in batch.groups:
        found: dict[Hashable, list[_Task]] = {}
        room = max(1, _HELD // sum(array.size for array in group.joint.arrays.values()))
        for members in _alike(group, further):
            k, first = members[0]
            model = batch.alone(group, k)
            fit = batch.as_one_fit(model, [first])
            with further.blaming(first):
                made = Prediction(FittedModel(model), model, fit, further.of(first), monitor, cases)
            reused = tuple((array.name, cells.tobytes()) for array, cells in made.forward.known.values())
            key = made.model.outline, reused, tuple(made.forward.names)
            found.setdefault(key, []).append(_Task(made, group, *np.array(members).T))
            if len(found[key]) >= min(room, _MOST_TASKS):
                yield found.pop(key)
        yield from found.values()


def _forwards(family: Sequence[_Task]) -> list[tuple[Forward, int]]:
    """For each prediction a program and its data set in that: one for all, if they can share a graph."""
    first, *others = (task.prediction for task in family)
    if others and not any(own.model.joint.latents for own in (first, *others)):
        with building(), contextlib.suppress(UnlikeDatasets):
            joint = first.model.batched_with([own.model for own in others])
            shared = Forward(joint, first.forward.names, first.forward.locate)
            return [(shared, k) for k in range(len(family))]
    return [(task.prediction.forward, 0) for task in family]


def predict_batch(
    compiled: Compiled, fit: Fit, data: Any, monitor: Monitor, seed: int | None, cases: Choice, by: str | None
) -> Fit:
    """As `predict`, with a data-set axis after the draws. A data set that `data` leaves out has NaN."""
    check_choice(cases)
    seed, batch = checked_seed(seed), FittedBatch(compiled, fit, pad=False)
    parts: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    labels, simulated = dict[Axis, Labels](), dict[str, None]()
    for family in _families(batch, _Further(compiled, batch, data, by), monitor, cases):
        for (made, group, positions, numbers), (forward, k) in zip(family, _forwards(family), strict=True):
            pooled = batch.as_one_fit(made.model.fitted.compiled, numbers.tolist())
            draws = draw(made.model, forward, pooled, seed * batch.size + int(numbers[0]), PURPOSE, k)
            for name, x in draws.items():
                x = np.moveaxis(x.reshape(*batch.lead, numbers.size, *x.shape[2:]), 2, 0)
                if not made.given.values and (unset := group.joint.arrays[name].unset) is not None:
                    x = np.where(unset[positions % len(unset)].reshape(-1, 1, 1, *x.shape[3:]), np.nan, x)
                parts.setdefault(f"{made.group}/{name}", []).append((numbers, x))
            labels = _agreed(labels, made.labels(draws))
        simulated |= dict.fromkeys(forward.simulated)
    arrays = {key: np.moveaxis(_joined(own, batch.size), 0, 2) for key, own in parts.items()}
    attrs: dict[str, str | int] = {"seed": seed, "simulated": ", ".join(simulated)}
    return with_groups(fit, make_fit(arrays, attrs, batch=True, labels=labels))


def _agreed(labels: Mapping[Axis, Labels], further: Mapping[Axis, Labels]) -> dict[Axis, Labels]:
    """An axis that data sets label differently is only counted."""
    return {**labels, **{axis: own if labels.get(axis, own) == own else () for axis, own in further.items()}}


def _joined(parts: list[tuple[np.ndarray, np.ndarray]], size: int) -> np.ndarray:
    """Counts stay integers, unless some cell is NaN."""
    whole = sum(len(x) for _, x in parts) == size and len({(x.dtype, x.shape[1:]) for _, x in parts}) == 1
    if whole and len(parts) == 1:
        return parts[0][1]
    return padded(parts, size, 0) if whole else padded([(at, x.astype(float)) for at, x in parts], size, np.nan)


@dataclass(frozen=True)
class _Scores:
    """Of one data set: the points, the log-likelihood (draw, point) of those that it has, and labels."""

    number: int
    points: Points
    kept: np.ndarray
    values: np.ndarray
    labels: Mapping[Axis, Labels]


def _scores(batch: FittedBatch, further: _Further, cases: Choice) -> Iterator[_Scores]:
    for group in batch.groups:
        if further.data is None and cases != "new":
            points = points_of(group)
            require_room(2 * points.size * batch.size, batch.count)
            present = points.present(group.datasets)
            for k, number in batch.members(group):
                sources, kept = sources_of(points.latents, batch.read(points, number)), np.flatnonzero(present[k])
                values = points.of_all(sources, batch.count, dataset=k)[0]
                yield _Scores(number, points, kept, values[:, kept], group.labels)
            continue
        for k, number in further.members(group):
            model = batch.alone(group, k)
            with further.blaming(number):
                points, draws, labels, _ = scoring(model, batch.as_one_fit(model, [number]), further.of(number), cases)
            (values,) = points.of_all(sources_of(points.latents, draws), batch.count)
            yield _Scores(number, points, np.arange(points.size), values, labels)


def log_likelihood_batch(compiled: Compiled, fit: Fit, data: Any, cases: Choice, by: str | None) -> Fit:
    """As `add_log_likelihood`, with a data-set axis after the draws. A point that a data set lacks is NaN."""
    check_choice(cases)
    batch = FittedBatch(compiled, fit, pad=data is None and cases != "new")
    scores = list(_scores(batch, _Further(compiled, batch, data, by), cases))
    kinds = list(dict.fromkeys(own.points for own in scores))
    names = {points.name for points in kinds}
    name, labels = (
        names.pop() if len(names) == 1 else SEVERAL,
        functools.reduce(_agreed, (own.labels for own in scores), dict[Axis, Labels]()),
    )
    if all(name in points.cellwise for points in kinds):
        shape = tuple(map(max, zip(*(points.cellwise[name].extents for points in kinds), strict=True)))
        places = {points: _cells_within(points.heads, shape) for points in kinds}
    else:
        texts = {points: points.labels for points in kinds}
        order = {text: k for k, text in enumerate(dict.fromkeys(text for own in texts.values() for text in own))}
        shape, labels = (len(order),), {(name, 0): tuple(order)}
        places = {points: np.array([order[text] for text in own]) for points, own in texts.items()}
    values = np.full((batch.count, batch.size, int(np.prod(shape))), np.nan)
    tricks = tuple(dict.fromkeys(trick for points in kinds for trick in points.tricks))
    while scores:
        break_ties((own := scores.pop()).values)
        values[:, own.number, places[own.points][own.kept]] = own.values
    arrays = {f"{LOG_LIKELIHOOD}/{name}": values.reshape(*batch.lead, batch.size, *shape)}
    attrs = score_attributes(tricks, data is not None or cases == "new")
    return with_groups(fit, make_fit(arrays, attrs, batch=True, labels=labels))


def _cells_within(heads: Heads, shape: tuple[int, ...]) -> np.ndarray:
    return np.ravel_multi_index(np.unravel_index(heads.cells, heads.variables[0][1] or (1,)), shape)


@dataclass(frozen=True, eq=False)
class BatchDIC:
    """The DIC of each data set: `result[3]` is that of data set 3, and each of its numbers is here an array.

    A data set that failed has NaN.
    """

    _index: pd.Index
    _each: Sequence[DIC | None]

    def __getitem__(self, dataset: int | str) -> DIC:
        if dataset not in self._index or (found := self._each[self._index.get_loc(dataset)]) is None:
            raise ModelError(f"data set {dataset} has no DIC", None, "jaxgibbs.failures(fit) lists those that failed.")
        return found

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in _TOTALS.split():
            raise AttributeError(name)
        return np.array([np.nan if own is None else getattr(own, name) for own in self._each])

    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame({name: getattr(self, name) for name in _TOTALS.split()}, self._index)

    def __repr__(self) -> str:
        return str(self.table())


def dic_batch(compiled: Compiled, fit: Fit) -> BatchDIC:
    batch = FittedBatch(compiled, fit)
    each: list[DIC | None] = [None] * batch.size
    for group in batch.groups:
        points = points_of(group)
        deviances, present = Deviances(points), points.present(group.datasets)
        for k, number in batch.members(group):
            each[number] = deviances(batch.read(points, number), batch.count, k, present[k])
    if tricks := dict.fromkeys(trick for own in each if own for trick in own.tricks):
        warn(trick_note(tricks))
    return BatchDIC(batch.index, each)
