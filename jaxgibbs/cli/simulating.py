"""The subcommands that simulate: `predict` and `study`."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import jaxgibbs as jg
from jaxgibbs.cli.arguments import (
    Assignments,
    By,
    Chains,
    Csv,
    DataFiles,
    DataSeed,
    Device,
    Dialect,
    Draws,
    Estimated,
    Latent,
    ModelFile,
    Plain,
    Progress,
    Quadrature,
    Warmup,
    assignments,
    file_option,
    load_model,
    names,
    sources_of,
)
from jaxgibbs.cli.console import note, show
from jaxgibbs.cli.finishing import Steps
from jaxgibbs.cli.outputs import check_outputs
from jaxgibbs.errors import ModelError

if TYPE_CHECKING:
    from jaxgibbs.predict.cases import Choice


class Cases(enum.StrEnum):
    same = "same"
    new = "new"


class Method(enum.StrEnum):
    sample = "sample"
    map = "map"
    mle = "mle"
    marginal = "marginal"


class Alternative(enum.StrEnum):
    two_sided = "two-sided"
    greater = "greater"
    less = "less"


def _values(text: str) -> object:
    return typer.Option(metavar="NAME=VALUE", help=f"{text} May be repeated.", show_default=False)


def predict(
    model: ModelFile,
    fit: Annotated[Path, typer.Argument(metavar="FIT", help="A file written by sample --out.", readable=False)],
    data: DataFiles = None,
    given: Assignments = None,
    by: By = None,
    dialect: Dialect = None,
    data_seed: DataSeed = None,
    new: Annotated[list[Path] | None, file_option("--new", "The data to predict at. May be repeated.")] = None,
    new_set: Annotated[list[str] | None, _values("More new data, written as for --set.")] = None,
    cases: Annotated[Cases | None, typer.Option(help="Whether new rows are the fitted cases, if in doubt.")] = None,
    monitor: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="By default the responses.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="Repeats the draws. By default a fresh one, which is printed.")
    ] = None,
    out: Annotated[Path | None, file_option("--out", "Save the fit with its predictions as NetCDF.")] = None,
    csv: Csv = False,
    device: Device = None,
) -> None:
    """Predict from a saved fit. --data and --set are as they were for sample."""
    from jaxgibbs.io.data import read_parts
    from jaxgibbs.io.datasets import with_sizes
    from jaxgibbs.language import walk

    check_outputs({"--out": out}, [model, fit, *(data or ()), *(new or ())])
    loaded, further, column = load_model(model, data, given, dialect, seed=data_seed, by=by), None, None
    if new or new_set:
        fitted, sources = loaded._compiled, sources_of(new, new_set, "--new-set")
        further = list(read_parts(sources, {*walk.names(fitted.program), *filter(None, [by])}))
        if (column := by if any(by in part.values for part in further) else None) is None:
            further = with_sizes(fitted.program, fitted.data, further, refit=False)
    whose: Choice = cases.value if cases else None
    result = loaded.predict(jg.load(fit), further, names(monitor), seed, whose, by=column, device=device)
    group, steps = "predictions" if further else "posterior_predictive", Steps()
    if seed is None:
        note(f"Repeat these draws with --seed {result[group].attrs['seed']}")
    if out:
        with steps.step(f"write {out}"):
            jg.save(result, out)
            note(f"Wrote {out}")
    with steps.step("print the predictions"):
        table = jg.summary(result, group=group).iloc[:, :5]
        show(table.dropna(how="all") if by else table, csv)
    steps.finish()


def study(
    model: ModelFile,
    data: DataFiles = None,
    given: Assignments = None,
    dialect: Dialect = None,
    truth: Annotated[list[str] | None, _values("A true value, or a grid such as 'b=c(0,0.5)'.")] = None,
    design: Annotated[list[str] | None, _values("Data that varies, such as 'N=c(20,50)'.")] = None,
    scenarios: Annotated[Path | None, file_option("--scenarios", "A table of true values, a row for each.")] = None,
    replicates: Annotated[int, typer.Option(help="Data sets simulated for each scenario.")] = 1000,
    seed: Annotated[int, typer.Option(help="Of the simulation and the fits.")] = 1,
    monitor: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="By default parameters and derived quantities.")
    ] = None,
    responses: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="The observed variables.")] = None,
    method: Annotated[Method, typer.Option(help="How each replicate is fitted.")] = Method.sample,
    latent: Latent = None,
    estimated: Estimated = None,
    quadrature: Quadrature = None,
    level: Annotated[float, typer.Option(help="The probability of the intervals.")] = 0.95,
    null: Annotated[list[str] | None, _values("The value that power is about, if not 0.")] = None,
    alternative: Annotated[Alternative, typer.Option(help="Where an interval must lie.")] = Alternative.two_sided,
    draws: Draws = 1000,
    warmup: Warmup = 1000,
    chains: Chains = 4,
    thin: Annotated[int, typer.Option(help="Sweeps per kept draw.")] = 1,
    plain: Plain = False,
    progress: Progress = True,
    estimates: Annotated[bool, typer.Option("--estimates", help="Print every replicate instead.")] = False,
    csv: Csv = False,
    device: Device = None,
) -> None:
    """Simulate and fit many data sets, and print bias, RMSE, coverage and power."""
    from jaxgibbs.studies.grid import first_values, table_rows

    true, varied, nulls = assignments(truth, "--truth"), assignments(design, "--design"), assignments(null, "--null")
    if wrong := [name for name, x in nulls.items() if getattr(x, "size", 1) != 1]:
        raise ModelError(f"--null {wrong[0]} must be one number")
    grid = [row | true for row in table_rows(scenarios)] if scenarios else [true]
    loaded = load_model(model, data, given, dialect, plain, defaults=lambda p: first_values(p, grid[0] | varied))
    result = loaded.study(
        grid,
        replicates,
        varied,
        seed,
        monitor=names(monitor),
        responses=names(responses),
        method=method.value,
        level=level,
        latent=names(latent),
        estimated=names(estimated),
        quadrature=quadrature,
        draws=draws,
        warmup=warmup,
        chains=chains,
        thin=thin,
        progress=progress,
        device=device,
    )
    note(result.description)
    table = result.table({name: float(x) for name, x in nulls.items()}, alternative=alternative.value)
    show(result.estimates if estimates else table, csv)
