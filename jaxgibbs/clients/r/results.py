"""Monitors as the R objects that rjags returns. They are built here, so that R never copies the draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.clients.r.serialization import Doubles, Object, strings

if TYPE_CHECKING:
    from jaxgibbs.clients.monitors import Monitor


def _by_name(monitors: Sequence[Monitor]) -> list[Monitor]:
    return sorted(monitors, key=lambda monitor: monitor.name)


def _span(monitor: Monitor) -> np.ndarray:
    return np.array([monitor.first, monitor.iterations[-1], monitor.thin], float)


def arrays(monitors: Sequence[Monitor]) -> dict[str, dict[str, Object]]:
    """By type and name, as `jags.samples` gives them."""
    found: dict[str, dict[str, Object]] = {monitor.type: {} for monitor in monitors}
    for monitor in _by_name(monitors):
        values = monitor.values
        axes = [""] * len(monitor.shape) + ["iteration"] * (monitor.type == "trace") + ["chain"] * (not monitor.pooled)
        attributes = {
            "dim": Object(np.array(values.shape), {"names": strings(axes)} if any(axes) else {}),
            "class": "mcarray",
            "varname": monitor.name,
            "type": monitor.type,
            "iterations": Object(_span(monitor), {"names": strings(["start", "end", "thin"])}),
        }
        found[monitor.type][monitor.name] = Object(Doubles([values]), attributes)
    return found


def mcmc_list(monitors: Sequence[Monitor], chains: int, without_holes: bool) -> Object:
    """A matrix for each chain, as `coda.samples` gives them. A trace that is pooled stands in each."""
    nodes, traces = list[str](), list[np.ndarray]()
    for monitor in _by_name(monitors):
        values, names = monitor.values, strings(monitor.nodes)
        if monitor.pooled:
            values = np.broadcast_to(values[..., None], (*values.shape, chains))
        kept = ~np.isnan(values[..., 0, 0].T)
        if without_holes and not kept.all():
            values, names = values.T[:, :, kept].T, names[kept.ravel()]
        nodes.extend(names)
        traces.append(np.moveaxis(values, -2, 0))
    attributes = {
        "dim": np.array([monitors[0].count, len(nodes)]),
        "dimnames": [None, strings(nodes)],
        "mcpar": _span(monitors[0]),
        "class": "mcmc",
    }
    return Object(
        [Object(Doubles([x[..., k] for x in traces]), attributes) for k in range(chains)], {"class": "mcmc.list"}
    )


def dic(kind: str, deviance: Monitor, penalty: Monitor | None = None) -> Object:
    """A penalty that is undefined is NA."""
    attributes = {"names": strings(deviance.nodes), "class": "mcarray"}
    penalties = np.full(deviance.shape, np.nan) if penalty is None else penalty.values
    parts = {"deviance": Object(deviance.values, attributes), "penalty": Object(penalties, attributes), "type": kind}
    return Object(parts, {"class": "dic"})
