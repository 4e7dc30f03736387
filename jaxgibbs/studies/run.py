"""Runs a simulation study: simulates every scenario, fits all the replicates as one batch, and lays out the results."""

from __future__ import annotations

import itertools
import numbers
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs import limits
from jaxgibbs.compiled.fixing import holding, read_fixed
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.unread import modelled_cells
from jaxgibbs.engine.settings import Settings, whole_number
from jaxgibbs.errors import ConvergenceWarning, DataError, ModelError, closest, warn
from jaxgibbs.io.data import Data, merge, read_parts
from jaxgibbs.io.datasets import Sizes, is_table, stack
from jaxgibbs.io.labelled import Labelled
from jaxgibbs.language import walk
from jaxgibbs.optimize.latent_nodes import Request
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.rewriting import Lineage
from jaxgibbs.sampling.job import Names, monitored_names
from jaxgibbs.studies import grid
from jaxgibbs.studies.design import Design, analysis_program
from jaxgibbs.studies.estimates import COLUMNS, DIVERGENT, ESS, RHAT, Estimates, by_optimizing, by_sampling
from jaxgibbs.studies.observing import Observer, held_values, observed_names
from jaxgibbs.studies.result import CONVERGED, FAILED, UNCONVERGED, Study

if TYPE_CHECKING:
    import pandas as pd

Arrays = Mapping[str, np.ndarray]
Observe = Callable[[dict[str, np.ndarray]], Mapping[str, Any]]

_TRIED = 20  # replicates with which the model is built, before a fault is taken to be that of all


@dataclass(eq=False)
class _Scenario:
    """One truth under one design. `true` has a leading axis of replicates, and `seen` has each replicate's data."""

    design: Design
    fixed: Arrays
    labels: dict[str, Any]
    held: Arrays = field(default_factory=dict)
    true: Arrays = field(default_factory=dict)
    seen: list[Arrays] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)  # by replicate, from 0

    @property
    def truth(self) -> Arrays:
        """All that a simulation does not draw."""
        return {**self.fixed, **{n: np.where(np.isnan(x), self.fixed.get(n, x), x) for n, x in self.held.items()}}


def request_for(method: str, latent: Names, estimated: Names, quadrature: int | None) -> Request | None:
    """The optimum that a study is to find in each replicate, or None if it is to sample."""
    if method not in ("sample", "map", "mle", "marginal"):
        raise ModelError(f"method cannot be {method!r}", None, 'Use "sample", "map", "mle" or "marginal".')
    if method == "sample" and (latent or estimated or quadrature is not None):
        raise ModelError("latent, estimated and quadrature do not apply to sampling", None, 'Use method="marginal".')
    return None if method == "sample" else Request.checked(method, latent, estimated, quadrature)


def study(
    model: Compiled,
    truth: Any,
    replicates: int,
    data: Any,
    settings: Settings,
    *,
    monitor: Names,
    responses: Names,
    observe: Observe | None,
    request: Request | None,
    level: float,
    inits: Any,
) -> Study:
    """As `Model.study`. The simulation and the fits take separate streams from the seed of the `settings`."""
    count = whole_number("replicates", replicates, 1)
    if isinstance(level, bool) or not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ModelError(f"level must be between 0 and 1, not {level!r}", None, "Try level=0.95.")
    scenarios = _scenarios(FittedModel(model), truth, data)
    designs = list(dict.fromkeys(own.design for own in scenarios))
    fixed = {name for own in scenarios for name in own.fixed}
    named = None if responses is None else monitored_names([model], responses)
    observed = observed_names(designs[0].template, fixed, named)
    _check_size(designs, observed, count * len(scenarios))
    for own in scenarios:
        own.held = held_values(own.design.fitted, observed, [*(named or ()), *designs[0].template.responses], fixed)
    wanted = None if monitor is None else monitored_names([model], monitor)
    names, drawn = _tabulated(scenarios[0], fixed, observed, wanted)
    fit_seed, *seeds = np.random.SeedSequence(settings.seed).generate_state(1 + len(designs), np.uint64).tolist()
    for design, seed in zip(designs, seeds, strict=True):
        _simulate([own for own in scenarios if own.design is design], names, observed, observe, count, seed)

    valid = [(own, k) for own in scenarios for k in range(count) if k not in own.faults]
    if not valid:
        raise ModelError(
            f"no replicate could be simulated: {scenarios[0].faults[0]}", None, "Give true values of more nodes."
        )
    analysis, batch = _batch(model, [(own.design, own.seen[k]) for own, k in valid])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* data sets failed")  # they are counted by scenario
        if request is None:
            found = by_sampling(analysis, batch, names, level, replace(settings, seed=fit_seed >> 1), inits)
        else:
            found = by_optimizing(analysis, batch, None if monitor is None else names, level, request, inits)
    method = request.kind if request else "sample"
    if lacking := [name for name in scenarios[0].true if name not in found.values]:
        warn(f'The table lacks {", ".join(lacking)}, of which method="{method}" gives no estimate.')
    for position, text in found.failures.items():
        valid[position][0].faults[valid[position][1]] = text
    positions = {pair: position for position, pair in enumerate(valid)}
    keys = {(own, k): (*own.labels.values(), k + 1) if own.labels else k + 1 for own in scenarios for k in range(count)}
    result = Study(
        _laid_out(
            scenarios, found, [np.array([positions.get((own, k), -1) for k in range(count)]) for own in scenarios]
        ),
        {key: {**own.design.given, **own.seen[k]} for (own, k), key in keys.items()},
        {key: own.faults[k] for (own, k), key in keys.items() if k in own.faults},
        tuple(valid[0][0].seen[valid[0][1]]),
        tuple(drawn),
        float(level),
    )
    _report(result, method)
    return result


def _scenarios(model: FittedModel, truth: Any, data: Any) -> list[_Scenario]:
    """Every truth under every design. Data among the true values, such as a sample size, goes to the design."""
    sizes, defined = Sizes(model.compiled.program, model.compiled.data), set(model.lineage.parents)
    used = walk.names(model.compiled.program)

    def rank(name: str) -> int | None:
        if name in model.arrays and name in defined:
            return sum(n > 1 for n in model.arrays[name].shape)
        return sizes.plates.ranks.get(name, 0) if name in used else None

    truth = grid.table_rows(truth) if is_table(truth) else truth
    truths, sources = grid.points(truth, rank, sizes.of), grid.points(data, rank, sizes.of)
    designs: dict[tuple[int, str], Design] = {}
    found = []
    for (k, (_, source)), (_, values) in itertools.product(enumerate(sources), truths):
        own = dict(values) if isinstance(values, Mapping) else merge(read_parts(values, None))
        further = {name: own.pop(name) for name in list(own) if name in used - defined}
        key = k, repr({name: x.array.tobytes() for name, x in merge(read_parts(further, None)).items()})
        if key not in designs:
            designs[key] = Design(model, sizes, [*(source if isinstance(source, list) else [source]), further])
        compiled = designs[key].compiled
        fixed = read_fixed(compiled, own)
        holding(compiled, {name: x for name, x in fixed.items() if name not in compiled.data.values})  # checks them
        found.append(_Scenario(designs[key], fixed, {}))
    distinct = list(designs.values())
    by_design = grid.columns([sources[k][0] for k, _ in designs], [own.given for own in distinct], "design")
    alike = [own for own in found if own.design is distinct[0]]
    if len(distinct) == len(sources):
        by_truth = grid.columns([label for label, _ in truths], [own.fixed for own in alike], "scenario")
        for k, scenario in enumerate(found):
            scenario.labels = {name: x[k // len(truths)] for name, x in by_design.items()}
            scenario.labels |= {name: x[k % len(truths)] for name, x in by_truth.items()}
        return found
    table = grid.columns([None] * len(found), [{**own.design.given, **own.fixed} for own in found], "scenario")
    return [replace(own, labels={name: x[k] for name, x in table.items()}) for k, own in enumerate(found)]


def _check_size(designs: Sequence[Design], observed: Collection[str], count: int) -> None:
    cells, name = max(
        (own.fitted.arrays[name].size, name) for own in designs for name in observed if name in own.fitted.arrays
    )
    if cells * count > limits.CELLS:
        problem = f"{count:,} replicates of {name} have {cells * count:,} cells, and the limit is {limits.CELLS:,}"
        raise DataError(problem, None, "Run smaller studies with different seeds.")


def _tabulated(
    scenario: _Scenario, fixed: Collection[str], observed: Collection[str], monitor: Sequence[str] | None
) -> tuple[list[str], list[str]]:
    """The variables to estimate, and the unknowns that each replicate draws from their priors.

    By default they are the parameters and what is derived from them. Effects and states are left out, and so is what
    lies only above the fixed nodes, whose draws from the prior are no true values.
    """
    design, model = scenario.design, scenario.design.fitted
    lineage, defined = (
        Lineage(model.program.model, shapes=False),
        [own.array.name for own in model.compiled.relations.statements],
    )
    observed = [name for name in observed if not np.isnan(scenario.held.get(name, 0)).any()]  # the rest are parameters
    unknown = [name for name in model.random if name not in observed and name not in design.covariates]
    causes = lineage.ancestors(set(observed).difference(scenario.held), stop={*fixed, *scenario.held})
    drawn = [name for name in unknown if name in causes and name not in fixed]
    for name in sorted(set(fixed) - lineage.ancestors(observed)):
        warn(f"None of {', '.join(observed)} depends on {name}. If others are observed, name them in responses.")
    own = {relation.target.name for relation, _ in walk.relations(design.compiled.program.model)}
    for name in (name for name in monitor or () if name not in own):
        near = closest(name.partition("[")[0], own)
        raise ModelError(
            f"cannot tabulate {name}, which is not a whole variable of the model",
            None,
            near and f"Did you mean {near}?",
        )
    if monitor is not None:
        return list(monitor), drawn

    def sources(name: str) -> set[str]:
        return lineage.ancestors(lineage.parents[name], stop=model.random).intersection(model.random)

    plates = Sizes(model.compiled.program, model.compiled.data).plates
    cases = {plates.of_axis(name, 0) for name in observed if name in model.arrays and model.arrays[name].size > 1}
    steps = lineage.ancestors(model.random)

    def is_of_cases(name: str) -> bool:
        return model.arrays[name].size > 1 and plates.of_axis(name, 0) in cases

    parameters = {n for n in drawn if model.arrays[n].size == 1 or not (sources(n) or is_of_cases(n))} | set(fixed)
    names = []
    for name in (name for name in dict.fromkeys(defined) if name in own and name not in observed):
        if name in model.random:
            names += [name] if name in parameters else []
        elif (above := sources(name)) and model.arrays[name].size == 1:
            names += (
                [name]
                if above <= {*drawn, *fixed, *scenario.held} and not above <= scenario.held.keys() - parameters
                else []
            )
        elif above and above <= parameters and name not in steps:
            names.append(name)
    if not (names := names or drawn):
        raise ModelError(f"{', '.join(observed)} depends on no unknown, so there is nothing to estimate")
    return names, drawn


def _simulate(
    scenarios: Sequence[_Scenario],
    names: Sequence[str],
    observed: Sequence[str],
    observe: Observe | None,
    count: int,
    seed: int,
) -> None:
    """Fills in the scenarios of one design."""
    design = scenarios[0].design
    arrays = design.fitted.arrays
    observer = None if observe else Observer(design, [name for name in observed if name in arrays])
    visible = [*(observer.names if observer else design.fitted.random), *design.covariates]
    wanted = list(
        dict.fromkeys([*visible, *(observed if observe else ()), *(name for name in names if name in arrays)])
    )
    for own, drawn in zip(
        scenarios, design.simulate(wanted, [own.truth for own in scenarios], count, seed), strict=True
    ):
        own.true = {name: drawn[name] for name in names if name in drawn}
        for name in visible:
            cells = np.concatenate([statement.cells for statement in arrays[name].statements])
            for k in np.flatnonzero(np.isnan(drawn[name].reshape(count, -1)[:, cells]).any(axis=1)).tolist():
                own.faults.setdefault(
                    k, f"the simulated {name} is not a number, as the values above it are invalid or extreme"
                )
        seen = {name: drawn[name] for name in design.covariates} | (observer(drawn) if observer else {})
        own.seen = [{name: x[k] for name, x in seen.items()} for k in range(count)]
        for k in (k for k in range(count) if observe and k not in own.faults):
            assert observe
            made = observe({**design.fitted.data, **{name: x[k].copy() for name, x in drawn.items()}})
            own.seen[k] = {**own.seen[k], **{name: x.array for name, x in merge(read_parts(made, None)).items()}}


def _batch(model: Compiled, replicates: Sequence[tuple[Design, Arrays]]) -> tuple[Compiled, dict[str, Any]]:
    """The model that fits the replicates, and their data as a batch. Only what a replicate has is observed there."""
    simulated = {name for _, seen in replicates for name in seen}
    program = analysis_program(model.program, simulated)
    made = {relation.target.name for relation, _ in walk.relations(program.data)}
    used, common = walk.names(program) - made, dict[Design, dict[str, Labelled]]()
    for design in dict.fromkeys(design for design, _ in replicates):
        own = design.fitted
        values = {
            name: own.plain_data(name) if name in own.random else x for name, x in own.data.items() if name in used
        }
        common[design] = {
            name: Labelled(x) for name, x in values.items() if name not in own.random or not np.isnan(x).all()
        }
    sets = [common[design] | {name: Labelled(np.asarray(x)) for name, x in seen.items()} for design, seen in replicates]
    errors = []
    for variables in sets[:: -(-len(sets) // _TRIED)]:
        try:
            analysis = Compiled(program, Data.of(variables), model.library, model.plain)
        except ModelError as error:
            errors.append(error)
        else:
            shared = {n for n in variables if n not in simulated}
            return analysis, stack(sets, analysis.data.only(shared))
    raise DataError(f"the simulated data cannot be fitted: {errors[0].problem}", errors[0].span, errors[0].remedy)


def _nodes(scenario: _Scenario, name: str) -> Iterator[tuple[int, str]]:
    """The cells of a variable that are unknown or follow from unknowns, each with its name."""
    design, array = scenario.design, scenario.design.fitted.arrays[name]
    values, labels = design.fitted.compiled.relations.values, design.compiled.labels
    varies = modelled_cells(array) & np.isnan(scenario.held.get(name, np.nan))
    for statement in (own for own in array.statements if own in values and values[own].leaves):
        varies[statement.cells] = True
    axes = [labels.get((array.name, k)) or range(1, n + 1) for k, n in enumerate(array.shape)]
    for cell in np.flatnonzero(varies).tolist():
        at = np.unravel_index(cell, array.shape) if array.shape else ()
        subscripts = ",".join(str(axis[i]) for axis, i in zip(axes, at, strict=True))
        yield cell, f"{array.name}[{subscripts}]" if array.shape else array.name


def _laid_out(scenarios: Sequence[_Scenario], found: Estimates, positions: Sequence[np.ndarray]) -> pd.DataFrame:
    """`positions` has each replicate's place in the batch, or -1. A node without an estimate is noted as a fault."""
    import pandas as pd

    frames = []
    for own, at in zip(scenarios, positions, strict=True):
        nodes, blocks = list[str](), []
        for name, true in ((name, x) for name, x in own.true.items() if name in found.values):
            cells = dict(_nodes(own, name))
            x = found.values[name][(slice(None), *map(slice, true.shape[1:]))][at]
            both = np.concatenate([true[..., None], x], axis=-1).reshape(at.size, -1, 1 + len(COLUMNS))
            blocks.append(both[:, list(cells)])
            nodes += cells.values()
        table = np.concatenate(blocks, axis=1)
        table[list(own.faults), :, 1:] = np.nan
        index = [*([label] for label in own.labels.values()), range(1, at.size + 1), nodes]
        names = [*own.labels, "replicate", "node"]
        frame = pd.DataFrame(
            table.reshape(-1, table.shape[2]), pd.MultiIndex.from_product(index, names=names), ["truth", *COLUMNS]
        )
        # An estimate at an edge has no interval and may be infinite. To drop those would hide the estimator's bias.
        estimated = np.isfinite(frame["truth"]) & frame["estimate"].notna()
        frame["status"] = np.where(
            estimated, np.where(np.repeat(found.unconverged[at], len(nodes)), UNCONVERGED, CONVERGED), FAILED
        )
        frames.append(frame)
        for k, node in zip(*np.nonzero(~estimated.to_numpy().reshape(at.size, -1)), strict=True):
            own.faults.setdefault(int(k), f"{nodes[node]} has no estimate, or no finite true value")
    return pd.concat(frames)


def _report(result: Study, method: str) -> None:
    rows = result.estimates
    unconverged = rows.index[rows["status"] == UNCONVERGED].droplevel(-1).nunique()
    total = f"of {len(result.datasets):,} replicates"
    if result.failures:
        key, reason = next(iter(result.failures.items()))
        text = f"{len(result.failures):,} {total} failed. The table counts them, and its measures rest on the others."
        warn(f"{text} The study's failures has every reason.\nReplicate {key}: {reason}")
    if unconverged:
        limits = f"R-hat is above {RHAT}, an ESS is below {ESS} or more than {DIVERGENT:.0%} of the draws diverge"
        why = f"{limits}. Raise warmup and draws" if method == "sample" else "the search found no regular maximum"
        text = f"{unconverged:,} {total} did not converge: {why}. The table counts them, and its measures include them."
        warn(text, ConvergenceWarning)
