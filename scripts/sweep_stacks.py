"""Fit the six stack loss regressions, and print their estimates, outliers, diagnostics and ranking side by side."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

import jaxgibbs as jg
from jaxgibbs.cli.console import application, note, run, show
from jaxgibbs.io.atomic import make_folder
from jaxgibbs.results.fit import Fit, as_tree

MODELS = {
    "A": "normal, vague",
    "B": "Laplace, vague",
    "C": "t(4), vague",
    "D": "normal, ridge",
    "E": "Laplace, ridge",
    "F": "t(4), ridge",
}
COEFFICIENTS = ["b0", "b", "sigma"]
NOTABLE = 0.01  # the outlier probability from which a day is listed

app = application()


@app.command(help=__doc__)
def main(
    draws: Annotated[int, typer.Option(help="Draws kept per chain.", min=100)] = 10_000,
    warmup: Annotated[int, typer.Option(help="Sweeps before the first draw.")] = 1_100,
    chains: Annotated[int, typer.Option(help="Chains per model.")] = 2,
    seed: Annotated[int, typer.Option(help="The same seed gives the same numbers.")] = 1,
    models: Annotated[str, typer.Option(metavar="LETTERS", help="The models to fit.")] = "".join(MODELS),
    figures: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the figures into this folder.")] = None,
) -> None:
    letters = list(dict.fromkeys(models.upper().replace(",", "")))
    if not letters or set(letters) - set(MODELS):
        raise typer.BadParameter("give letters from A to F, such as ADF", param_hint="--models")
    folder = figures and make_folder(figures)
    loaded, fits = {}, {}
    for letter in letters:
        note(f"Fitting {letter}: {MODELS[letter]}")
        loaded[letter] = model = jg.examples.load(f"stacks_{letter.lower()}")
        fits[letter] = model.sample(draws=draws, warmup=warmup, chains=chains, seed=seed, log_likelihood=True)
    summaries = {letter: jg.summary(fit, COEFFICIENTS) for letter, fit in fits.items()}
    ols = least_squares()

    print("Stack loss on air flow (b[1]), water temperature (b[2]) and acid concentration (b[3])")
    print("Errors and priors: " + "; ".join(f"{letter} {MODELS[letter]}" for letter in letters))
    section("Posterior mean (sd), and least squares (standard error)", side_by_side({**summaries, "OLS": ols}))
    section("Point estimates", point_estimates(loaded, summaries, ols))
    section(f"Probability of lying 2.5 sigma off the plane, for days where one reaches {NOTABLE}", outliers(fits))
    section("Diagnostics of the coefficients and sigma", diagnostics(summaries))
    section("Ranking by leave-one-out prediction: a higher elpd and a lower DIC are better", ranking(loaded, fits))
    print("A gap within two of its standard errors is no clear difference. Above a Pareto k of 0.7, elpd is rough.")
    if folder:
        draw(fits, folder)


def section(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}")
    show(table)


def least_squares() -> pd.DataFrame:
    _, (path,) = jg.examples.files("stacks_a")
    data = json.loads(path.read_text(encoding="utf-8"))
    fit = jg.closed_form.ols(data["x"], data["Y"])
    columns = {"mean": [*fit.coefficients, fit.sigma], "sd": [*fit.standard_errors, np.nan]}
    return pd.DataFrame(columns, pd.Index(["b0", "b[1]", "b[2]", "b[3]", "sigma"], name="node"))


def side_by_side(summaries: dict[str, pd.DataFrame]) -> pd.DataFrame:
    def cell(row: pd.Series) -> str:
        return f"{row['mean']:.2f}" + ("" if np.isnan(row["sd"]) else f" ({row['sd']:.2f})")

    return pd.DataFrame({name: table.apply(cell, axis=1) for name, table in summaries.items()})


def point_estimates(models: dict[str, jg.Model], summaries: dict[str, pd.DataFrame], ols: pd.DataFrame) -> pd.DataFrame:
    """A search that finds no regular maximum leaves its column empty."""
    parts = {}
    for letter, model in models.items():
        parts[letter] = table = summaries[letter][["mean", "2.5%", "97.5%"]].copy()
        for kind in ("map", "mle"):
            best = model.optimize(kind, monitor=COEFFICIENTS)
            table[kind.upper()] = np.hstack([best.values[name] for name in COEFFICIENTS]) if best.converged else np.nan
            if not best.converged:
                note(f"{letter} has no {kind.upper()}. {best.message}")
        table["OLS"] = ols["mean"]
    return pd.concat(parts, names=["model"])


def outliers(fits: dict[str, Fit]) -> pd.DataFrame:
    chances = {letter: fit["posterior"]["outlier"].mean(("chain", "draw")).to_series() for letter, fit in fits.items()}
    table = pd.DataFrame(chances).rename_axis("day")
    return table[table.max(axis=1) >= NOTABLE].map("{:.3f}".format)


def diagnostics(summaries: dict[str, pd.DataFrame]) -> pd.DataFrame:
    def worst(table: pd.DataFrame) -> dict[str, str]:
        return {
            "largest R-hat": f"{table['r_hat'].max():.3f}".replace("nan", "-"),
            "least bulk ESS": f"{table['ess_bulk'].min():.0f}",
            "least tail ESS": f"{table['ess_tail'].min():.0f}",
        }

    return pd.DataFrame({letter: worst(table) for letter, table in summaries.items()})


def ranking(models: dict[str, jg.Model], fits: dict[str, Fit]) -> pd.DataFrame:
    from arviz_stats import loo

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter")  # the table has a column for it
        scores: dict[str, Any] = {letter: loo(as_tree(fit), pointwise=True) for letter, fit in fits.items()}
    order = sorted(scores, key=lambda letter: -scores[letter].elpd)
    rows = []
    for rank, letter in enumerate(order, 1):
        gaps = np.asarray(scores[order[0]].elpd_i) - np.asarray(scores[letter].elpd_i)
        numbers = {
            "elpd": scores[letter].elpd,
            "gap": gaps.sum(),
            "se of gap": np.sqrt(gaps.size * gaps.var()),
            "Pareto k": float(scores[letter].pareto_k.max()),
            "DIC": models[letter].dic(fits[letter]).dic,
        }
        rows.append({"model": f"{letter} {MODELS[letter]}", "rank": rank} | {k: f"{x:.2f}" for k, x in numbers.items()})
    return pd.DataFrame(rows).set_index("model")


def draw(fits: dict[str, Fit], folder: Path) -> None:
    named = {f"{letter} {MODELS[letter]}": fit for letter, fit in fits.items()}
    days = jg.plots.means(named, "outlier")
    days.axes[0].set(xlabel="day", ylabel="probability of an outlier")
    for name, figure in {"posteriors": jg.plots.density(named, COEFFICIENTS), "outliers": days}.items():
        figure.save(folder / f"stacks_{name}.png")
        note(f"Wrote {folder / f'stacks_{name}.png'}")


if __name__ == "__main__":
    run(app)
