"""Fits with some unknowns held at given values.

The chains run on the model that has those values as data. The fit is of the model itself, with constant draws of them,
so that predictions and scores take them for parameters and not for observations.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxgibbs.compiled.fixing import FIXED, as_sampled, fixed_in, holding, read_fixed
from jaxgibbs.compiled.matching import RECORD, record
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.engine.settings import Settings
from jaxgibbs.errors import ModelError
from jaxgibbs.results.fit import Fit, as_tree, from_tree, group_names, model_name
from jaxgibbs.results.observed import OBSERVED, as_counts
from jaxgibbs.sampling import runs
from jaxgibbs.sampling.job import GivenInits, Names


def sample(
    model: Compiled,
    fixed: Any,
    settings: Settings,
    thin: int | None,
    monitor: Names,
    inits: Any,
    check: bool,
    log_likelihood: bool,
) -> Fit:
    if not (values := read_fixed(model, fixed)):
        return runs.sample(model, settings, thin, monitor, inits, check, log_likelihood)
    names = list(dict.fromkeys([*runs.recorded_names(model, monitor, settings, log_likelihood), *values]))
    if "deviance" in names and "deviance" not in model.joint.arrays:
        problem = "deviance cannot be monitored with fixed, as it would count the fixed nodes as data"
        raise ModelError(problem, None, "Use model.dic(fit) or log_likelihood=True.")
    starts, held = free_starts(model, inits, settings.chains, values), holding(model, values)
    return _restated(
        model, values, log_likelihood, lambda: runs.sample(held, settings, thin, names, starts, check, False)
    )


def free_starts(model: Compiled, inits: Any, chains: int, values: Mapping[str, np.ndarray]) -> GivenInits:
    """Each chain's initial values, without those of the fixed cells."""
    given = runs.given_inits(model, inits, chains)
    return given and [{name: _free(x, values.get(name)) for name, x in own.items()} for own in given]


def _free(start: np.ndarray, fixed: np.ndarray | None) -> np.ndarray:
    if fixed is None or fixed.size != start.size:
        return start
    return np.where(np.isnan(fixed).reshape(start.shape), start, np.nan)


def extend(model: Compiled, fit: Fit, draws: int, check: bool, **options: Any) -> Fit:
    if not (values := fixed_in(model, fit)):
        return runs.extend(model, fit, draws, check, **options)
    held, scored = as_sampled(model, fit), "log_likelihood" in group_names(fit)
    bare = from_tree(as_tree(fit).drop_nodes(["log_likelihood"], errors="ignore"))
    return _restated(model, values, scored, lambda: runs.extend(held, bare, draws, check, **options))


def _restated(model: Compiled, values: Mapping[str, np.ndarray], scored: bool, run: Callable[[], Fit]) -> Fit:
    """Runs the model that has the values as data, and gives its fit the data of the model itself."""
    tree = as_tree(run()).copy()
    stored = {name: [None if math.isnan(v) else v for v in x.ravel().tolist()] for name, x in values.items()}
    for node in (tree, tree["posterior"]):
        node.attrs = {**node.attrs, RECORD: record(model), FIXED: json.dumps(stored)}
    observed = tree[OBSERVED].to_dataset()
    for key, x in list(observed.data_vars.items()):
        if (name := model_name(x)) not in values:
            continue
        if (data := model.joint.arrays[name].data) is None:
            observed = observed.drop_vars([key, *x.dims])
        else:
            observed[key] = x.copy(data=as_counts(model.relations, name, data.reshape(x.shape)))
    tree[OBSERVED] = observed
    fit = from_tree(tree if observed.data_vars else tree.drop_nodes(OBSERVED))
    if scored and fit.attrs["draws"]:
        from jaxgibbs.predict.scores import add_log_likelihood

        return add_log_likelihood(model, fit)
    return fit
