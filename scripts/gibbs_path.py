"""Draw the path of scalar Gibbs updates beside that of the block update, for a line's intercept and slope."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer

import jaxgibbs as jg
from jaxgibbs.cli.console import application, note, run
from jaxgibbs.io.atomic import make_folder
from jaxgibbs.io.data import read_data
from jaxgibbs.plots.panels import COLOURS, grid

AXES = ("alpha", "beta")
TAU = 4.0  # given as data, which leaves two unknowns with an exact normal posterior
SHIFT = 5.0  # added to x: the further it is from 0, the more the intercept and slope are correlated
VAGUE = 1e-4  # the precision of the example's priors

app = application()


@app.command(help=__doc__)
def main(
    figures: Annotated[Path, typer.Option(metavar="DIR", help="Write gibbs_path.png into this folder.")],
    sweeps: Annotated[int, typer.Option(help="Sweeps of each sampler.", min=1, max=1000)] = 30,
    seed: Annotated[int, typer.Option(help="The same seed gives the same paths.", min=0, max=2**31 - 1)] = 1,
) -> None:
    folder = make_folder(figures)
    code, files = jg.examples.files("line")
    line = read_data(files).values
    data = {"x": line["x"] + SHIFT, "y": line["y"], "tau": TAU}
    exact = jg.closed_form.bayesian_ridge(data["x"], data["y"], phi=VAGUE, tau=TAU, intercept_precision=VAGUE)
    root = np.linalg.cholesky(exact.covariance)
    start = exact.mean + root @ [-2.5, 0]
    angles = np.linspace(0, 2 * np.pi, 200)
    ring = root @ [np.cos(angles), np.sin(angles)]

    figure, axes = grid(1, 2, 9, 4.4, sharex=True, sharey=True)
    for ax, title, plain in zip(axes[0], ("One unknown at a time", "Both in one block"), (True, False), strict=True):
        model = jg.Model.from_file(code, data, plain=plain)
        states = run_kernel(model, start, sweeps, seed)
        for radius in (1, 2, 3):
            ax.fill(*(exact.mean[:, None] + radius * ring), color=COLOURS[0], alpha=0.1, linewidth=0)
        ax.plot(*path_through(model, states).T, color=COLOURS[3], linewidth=0.9)
        ax.plot(*states[1:].T, "o", color=COLOURS[3], markersize=3)
        ax.plot(*start, "s", color="black", markersize=5)
        ax.annotate("start", start, xytext=(6, 5), textcoords="offset points", fontsize=9)
        ax.set_title(f"{title}\n{model.plan().updates[0].title}", fontsize=10)
        ax.set_xlabel("intercept")
    axes[0, 0].set_ylabel("slope")
    correlation = exact.covariance[0, 1] / exact.sd.prod()
    caption = (
        f"{sweeps} sweeps each. The shading is the exact posterior at 1, 2 and 3 sd: correlation {correlation:.2f}."
    )
    figure.supxlabel(caption, fontsize=9)
    figure.save(folder / "gibbs_path.png")
    note(f"Wrote {folder / 'gibbs_path.png'}")


def run_kernel(model: jg.Model, start: np.ndarray, sweeps: int, seed: int) -> np.ndarray:
    """The start and the state after each sweep, a row each."""
    with jax.enable_x64(True):
        kernel = model.kernel(warmup=0, inits=dict(zip(AXES, start, strict=True)))
        keys = jax.random.split(jax.random.key(seed), sweeps + 1)
        step, states = jax.jit(kernel.step), [kernel.init(keys[0])]
        for key in keys[1:]:
            states.append(step(key, states[-1]))
        return np.array([[float(state.values[name]) for name in AXES] for state in states])


def path_through(model: jg.Model, states: np.ndarray) -> np.ndarray:
    """The point after every update. Each moves its own unknowns once a sweep, so the states determine these."""
    moves = [np.isin(AXES, [latent.name for latent in update.latents]) for update in model.plan().updates]
    points = [states[0]]
    for state in states[1:]:
        for moved in moves:
            points.append(np.where(moved, state, points[-1]))
    return np.array(points)


if __name__ == "__main__":
    run(app)
