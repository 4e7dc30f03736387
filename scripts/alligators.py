"""Fit the multinomial logit of alligators' food by lake and size, and print its effects and a test of its fit."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from scipy import special

import jaxgibbs as jg
from jaxgibbs.cli.console import application, fail, note, run, show
from jaxgibbs.io.atomic import make_folder

# For each effect: its variable, what its subscripts run over, and its meaning.
EFFECTS = {
    "food": ("alpha", ["foods"], "log odds against fish, small animals in Lake Hancock"),
    "lake": ("b", ["lakes", "foods"], "shifts in the log odds against fish, summing to 0 over the lakes"),
    "size": ("g", ["sizes", "foods"], "shifts in the log odds against fish, summing to 0 over the sizes"),
}

app = application()


@app.command(help=__doc__)
def main(
    draws: Annotated[int, typer.Option(help="Draws kept per chain.", min=100)] = 10_000,
    warmup: Annotated[int, typer.Option(help="Sweeps before the first draw.")] = 1_100,
    chains: Annotated[int, typer.Option(help="The number of chains.")] = 2,
    seed: Annotated[int, typer.Option(help="The same seed gives the same numbers.")] = 1,
    figures: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the figures into this folder.")] = None,
) -> None:
    folder = figures and make_folder(figures)
    path, _ = jg.examples.files("alligators")
    labels = json.loads(path.with_name("labels.json").read_text(encoding="utf-8"))
    model, monitor = jg.examples.load("alligators"), ["alpha", "b", "g", "G2"]
    fit = model.sample(draws=draws, warmup=warmup, chains=chains, seed=seed, monitor=monitor)
    best = model.optimize("mle", monitor=monitor)
    if not best.converged:
        fail(f"there is no maximum of the likelihood. {best.message}")

    for effect, (variable, axes, meaning) in EFFECTS.items():
        table = jg.summary(fit, variable)[["mean", "sd", "2.5%", "97.5%", "ess_bulk", "r_hat"]]
        table.insert(4, "MLE", np.ravel(best.values[variable]))
        table.index = pd.MultiIndex.from_product([labels[axis] for axis in axes], names=[axis[:-1] for axis in axes])
        print(f"{effect.capitalize()} effects ({variable}): {meaning}")
        show(table[table["sd"] > 0])  # fish is the reference
        print()

    g2, posterior = float(best.values["G2"]), jg.summary(fit, "G2").iloc[0]
    freedom = degrees_of_freedom(*(len(labels[axis]) for axis in ("lakes", "sizes", "foods")))
    print(f"G2 has the posterior mean {posterior['mean']:.2f} and sd {posterior['sd']:.2f}.")
    print(
        f"G-test of fit at the MLE: G2 = {g2:.4f} on {freedom} degrees of freedom, "
        f"p = {special.chdtrc(freedom, g2):.3f}. A small p would call for an interaction of lake and size."
    )

    if folder:
        for effect, (variable, axes, meaning) in EFFECTS.items():
            figure = jg.plots.boxes(fit, variable, labels=[labels[axis] for axis in axes])
            figure.suptitle(f"{effect.capitalize()} effects: {meaning}", fontsize=10, wrap=True)
            figure.save(folder / f"alligators_{effect}.png")
            note(f"Wrote {folder / f'alligators_{effect}.png'}")


def degrees_of_freedom(lakes: int, sizes: int, foods: int) -> int:
    """The free cells less the parameters, which is the size of the interaction that the model leaves out."""
    return (lakes - 1) * (sizes - 1) * (foods - 1)


if __name__ == "__main__":
    run(app)
