"""The result of a simulation study, and its performance measures.

Each measure is a mean over replicates, or the root of one, so its Monte Carlo standard error follows from their spread.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.results.tables import as_text

if TYPE_CHECKING:
    import pandas as pd

FAILED, UNCONVERGED, CONVERGED = "failed", "unconverged", "converged"


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """`estimates` has a row for each scenario, replicate and node: the truth, the estimate, its interval and a status.

    `datasets` has the data of each replicate, and `failures` the reason why some have no fit. Both are keyed as
    `estimates` is, without the node. `observed` names what the fits saw, and `drawn` the unknowns that each replicate
    drew afresh from their priors.
    """

    estimates: pd.DataFrame
    datasets: Mapping[Any, Mapping[str, np.ndarray]]
    failures: Mapping[Any, str]
    observed: tuple[str, ...]
    drawn: tuple[str, ...]
    level: float

    def table(
        self,
        null: float | Mapping[str, float] = 0.0,
        *,
        alternative: Literal["two-sided", "greater", "less"] = "two-sided",
        estimate: Literal["mean", "median"] = "mean",
        converged_only: bool = False,
    ) -> pd.DataFrame:
        """Bias, RMSE, coverage and power for each scenario and node, each with its Monte Carlo standard error.

        Power is the share of intervals that exclude `null`, or that lie above or below it. `null` may be given by
        variable or node. The measures rest on the `used` replicates: those that have an estimate. One that has
        `no_interval`, as at a variance of 0, neither covers the truth nor excludes the null.
        """
        import pandas as pd

        for name, value, known in (
            ("alternative", alternative, ("two-sided", "greater", "less")),
            ("estimate", estimate, ("mean", "median")),
        ):
            if value not in known:
                raise ModelError(f"{name} cannot be {value!r}", None, f"Use one of {', '.join(known)}.")
        rows = self.estimates
        point, nulls = rows["median" if estimate == "median" else "estimate"], self._nulls(null)
        failed, unconverged = rows["status"] == FAILED, rows["status"] == UNCONVERGED
        used = ~failed & ~(unconverged & converged_only)
        above, below = rows["lower"] > nulls, rows["upper"] < nulls
        terms = {
            "truth": rows["truth"],
            "bias": point - rows["truth"],
            "rmse": (point - rows["truth"]) ** 2,
            "coverage": (rows["lower"] <= rows["truth"]) & (rows["truth"] <= rows["upper"]),
            "power": {"greater": above, "less": below, "two-sided": above | below}[alternative],
            "width": rows["upper"] - rows["lower"],
        }
        levels = [k for k in range(rows.index.nlevels) if k != rows.index.nlevels - 2]  # all but the replicate

        def grouped(columns: pd.DataFrame) -> Any:
            return columns.groupby(level=levels if len(levels) > 1 else levels[0], sort=False, dropna=False)

        groups = grouped(pd.DataFrame(terms).astype(float).where(used, axis=0))
        bare = used & terms["width"].isna()
        kinds = {"used": used, FAILED: failed, UNCONVERGED: unconverged} | ({"no_interval": bare} if bare.any() else {})
        means, errors, counts = groups.mean(), groups.sem(), grouped(pd.DataFrame(kinds)).sum()
        for measures in (means, errors):
            measures.loc[means["width"].isna(), ["coverage", "power"]] = np.nan
        means["rmse"] **= 0.5
        errors["rmse"] /= 2 * means["rmse"].where(means["rmse"] > 0, 1)  # by the delta method
        table = {"truth": grouped(rows[["truth"]]).mean()["truth"]}
        for name in ("bias", "rmse", "coverage", "power"):
            table |= {name: means[name], f"{name}_mcse": errors[name]}
        return pd.DataFrame({**table, "width": means["width"], **counts})

    def _nulls(self, null: float | Mapping[str, float]) -> np.ndarray:
        nodes = self.estimates.index.get_level_values(-1)
        if not isinstance(null, Mapping):
            return np.full(len(nodes), float(null))
        variables = {node: node.partition("[")[0] for node in nodes.unique()}
        if wrong := [name for name in null if name not in variables and name not in variables.values()]:
            remedy = f"It has {', '.join(dict.fromkeys(variables.values()))}."
            raise ModelError(f"null names {wrong[0]}, which the study does not tabulate", None, remedy)
        return np.asarray(
            nodes.map({node: null.get(node, null.get(name, 0.0)) for node, name in variables.items()}), float
        )

    @property
    def description(self) -> str:
        """What was simulated, in a sentence or two."""
        text = f"{len(self.datasets):,} replicates of {', '.join(self.observed)}, with {100 * self.level:g}% intervals."
        return text + f" Drawn afresh from their priors: {', '.join(self.drawn)}." * bool(self.drawn)

    def __repr__(self) -> str:
        return f"{self.description}\n{as_text(self.table())}"
