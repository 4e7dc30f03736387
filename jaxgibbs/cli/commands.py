"""The subcommands. Each imports what it needs when it runs, so that help and a syntax check never wait for JAX."""

from __future__ import annotations

import enum
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxgibbs as jg
from jaxgibbs import examples, limits
from jaxgibbs.cli import simulating
from jaxgibbs.cli.arguments import (
    Assignments,
    By,
    Chains,
    Coda,
    Csv,
    DataFiles,
    DataSeed,
    Device,
    Dialect,
    Draws,
    Estimated,
    Latent,
    ModelFile,
    Monitor,
    Plain,
    Progress,
    Quadrature,
    Warmup,
    assignments,
    dialect_of,
    file_option,
    load_model,
    names,
    sources_of,
)
from jaxgibbs.cli.console import application, fail, note, show
from jaxgibbs.cli.finishing import INTERRUPTED, Steps
from jaxgibbs.cli.outputs import check_outputs
from jaxgibbs.errors import ModelError
from jaxgibbs.io.text import read_text
from jaxgibbs.language import walk
from jaxgibbs.language.parser import parse

_LISTED = 10  # data sets whose fault is spelt out

app = application("Fit BUGS and JAGS models. To start, try: jaxgibbs example line")


class Precision(enum.StrEnum):
    float64 = "float64"
    float32 = "float32"


class Estimate(enum.StrEnum):
    map = "map"
    mle = "mle"
    marginal = "marginal"


class Format(enum.StrEnum):
    dot = "dot"
    svg = "svg"


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    if version or context.invoked_subcommand is None:
        print(f"jaxgibbs {jg.__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def sample(
    model: ModelFile,
    data: DataFiles = None,
    given: Assignments = None,
    by: By = None,
    dialect: Dialect = None,
    inits: Annotated[list[Path] | None, file_option("--inits", "Initial values: one file, or one per chain.")] = None,
    monitor: Monitor = None,
    draws: Draws = 1000,
    warmup: Warmup = 1000,
    chains: Chains = 4,
    thin: Annotated[int | None, typer.Option(help="Sweeps per kept draw. Warm-up chooses it, up to 20.")] = None,
    seed: Annotated[int | None, typer.Option(help="Repeats a run. By default a fresh one, which is printed.")] = None,
    data_seed: DataSeed = None,
    until_ess: Annotated[float | None, typer.Option(help="Go on until this effective sample size.")] = None,
    max_draws: Annotated[int | None, typer.Option(help="The most draws per chain for --until-ess.")] = None,
    precision: Annotated[Precision | None, typer.Option(help="Of the sampler's arithmetic.")] = None,
    checkpoint: Annotated[Path | None, file_option("--checkpoint", "Save progress here, and resume from it.")] = None,
    log_likelihood: Annotated[bool, typer.Option("--log-likelihood", help="Keep it in --out, for az.loo.")] = False,
    summary_only: Annotated[bool, typer.Option("--summary-only", help="With --by, keep no draws.")] = False,
    plain: Plain = False,
    progress: Progress = True,
    check_convergence: Annotated[bool, typer.Option(help="Warn of a poor R-hat or ESS.")] = True,
    out: Annotated[Path | None, file_option("--out", "Save the fit as NetCDF, such as fit.nc.")] = None,
    coda: Coda = None,
    report: Annotated[Path | None, file_option("--report", "Write an HTML report with plots.")] = None,
    csv: Csv = False,
    device: Device = None,
) -> None:
    """Draw from the posterior and print its summary."""
    from jaxgibbs.results.fit import group_names

    inits = inits or []
    check_outputs({"--out": out, "--report": report, "--checkpoint": checkpoint}, [model, *(data or ()), *inits], coda)
    for option, wanted in {"--report": report, "--coda": coda, "--log-likelihood": log_likelihood}.items():
        if wanted and by is not None:
            raise ModelError(
                f"{option} is for one data set, so it cannot go with --by", None, "Save the fit with --out."
            )
    if summary_only and by is None:
        raise ModelError("--summary-only is for many data sets", None, "Give --by too, or leave it out.")
    loaded = load_model(model, data, given, dialect, plain, data_seed, by=by)
    if data_seed is None and walk.stochastic_names(parse(loaded.code, None, dialect_of(dialect)).data):
        note("The data block draws the same data whatever --seed is. For other data, give --data-seed.")
    settings: dict[str, Any] = {
        "draws": draws,
        "warmup": warmup,
        "chains": chains,
        "seed": seed,
        "monitor": names(monitor),
        "inits": inits[0] if len(inits) == 1 else inits or None,
        "progress": progress,
        "check_convergence": False,
        "precision": precision.value if precision else None,
        "checkpoint": checkpoint,
        "device": device,
        "until_ess": until_ess,
        "max_draws": max_draws,
    }
    if by is None:
        fit = loaded.sample(thin=thin, log_likelihood=log_likelihood, **settings)
    else:
        settings |= {"thin": 1 if thin is None else thin, "summary_only": summary_only}
        fit = loaded.sample_batch(sources_of(data, given), by=by, **settings)
    interrupted = fit.attrs["stopped"] == "interrupted"
    if interrupted and not summary_only and not fit["posterior"].sizes.get("draw"):
        raise typer.Exit(INTERRUPTED)  # an empty fit must not replace an earlier one
    if seed is None:
        note(f"Repeat this run with --seed {fit.attrs['seed']}")
    steps = Steps(interrupted)
    if log_likelihood and "log_likelihood" not in group_names(fit):  # a warning has given the reason
        steps.faults.append("the fit has no log-likelihood")
    if out:
        with steps.step(f"write {out}"):
            jg.save(fit, out)
            note(f"Wrote {out}")
    _summarise(steps, fit, None, csv, coda)
    if report:
        with steps.step(f"write {report}"):
            loaded.report(fit, report)
            note(f"Wrote {report}")
    if check_convergence:
        _check_convergence(steps, fit)
    steps.finish()


@app.command()
def check(
    model: ModelFile, data: DataFiles = None, given: Assignments = None, dialect: Dialect = None, plain: Plain = False
) -> None:
    """Check a model's syntax. With data, compile it and print its plan."""
    if data or given:
        print(load_model(model, data, given, dialect, plain).plan())
        return
    parse(read_text(model, limits.MODEL_BYTES), model.name, dialect_of(dialect))
    print(f"{model}: the syntax is correct. Add --data to check names, distributions and subscripts.")


@app.command()
def optimize(
    model: ModelFile,
    data: DataFiles = None,
    given: Assignments = None,
    by: By = None,
    dialect: Dialect = None,
    data_seed: DataSeed = None,
    kind: Annotated[
        Estimate, typer.Option(help="The posterior mode, maximum likelihood, or that with latent nodes integrated out.")
    ] = Estimate.map,
    fix: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Hold an unknown at a value. May be repeated.")
    ] = None,
    latent: Latent = None,
    estimated: Estimated = None,
    quadrature: Quadrature = None,
    inits: Annotated[Path | None, file_option("--inits", "Initial values.")] = None,
    monitor: Monitor = None,
    csv: Csv = False,
    device: Device = None,
) -> None:
    """Print the most likely values and their standard errors."""
    fixed = assignments(fix, "--fix")
    loaded = load_model(model, data, given, dialect, seed=data_seed, by=by)
    options: dict[str, Any] = {"fixed": fixed or None, "inits": inits, "monitor": names(monitor), "device": device}
    options |= {"latent": names(latent), "estimated": names(estimated), "quadrature": quadrature}
    if by is None:
        best = loaded.optimize(kind.value, **options)
    else:
        best = loaded.optimize_batch(sources_of(data, given), kind.value, by=by, **options)
    show(table := best.table(), csv)
    if best.dropped:
        note(f"Left out: the priors of {', '.join(best.dropped)}.")
    if by is not None:
        endings = zip(table.index.unique("dataset"), best.converged, best.status, best.message, strict=True)
        if faults := [f"\n{label} ({status}): {text}" for label, regular, status, text in endings if not regular]:
            fail(f"no regular maximum in {len(faults)} of {len(best.status)} data sets{''.join(faults[:_LISTED])}")
        return
    if not best.converged:
        fail(f"no regular maximum ({best.status}): the table holds the point where the search ended\n{best.message}")
    height = (
        f"density {best.log_density:.6g}"
        if kind is Estimate.map
        else f"likelihood {best.log_density:.8g}, AIC {best.aic:.8g}"
    )
    note(f"Log {height}. {best.message}")


app.command()(simulating.predict)
app.command()(simulating.study)


@app.command()
def graph(
    model: ModelFile,
    data: DataFiles = None,
    given: Assignments = None,
    dialect: Dialect = None,
    out: Annotated[Path | None, file_option("--out", "Write to a .svg or .dot file, not to stdout.")] = None,
    form: Annotated[Format, typer.Option("--format", help="What goes to stdout.")] = Format.dot,
) -> None:
    """Draw the model's graph, with a plate for each loop."""
    if out:
        from jaxgibbs.plots.diagram import format_of

        check_outputs({"--out": out}, [model, *(data or ())])
        format_of(out)
    diagram = load_model(model, data, given, dialect).graph()
    if out:
        diagram.save(out)
        note(f"Wrote {out}")
    else:
        print(getattr(diagram, form.value), end="")


@app.command()
def summary(
    fit: Annotated[Path, typer.Argument(metavar="FIT", help="A file written by sample --out.", readable=False)],
    variables: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="Only these, as beta,sigma.")] = None,
    coda: Coda = None,
    csv: Csv = False,
) -> None:
    """Print the summary of a saved fit."""
    check_outputs({}, [fit], coda)
    loaded, steps = jg.load(fit), Steps()
    _summarise(steps, loaded, names(variables), csv, coda)
    _check_convergence(steps, loaded)
    steps.finish()


@app.command()
def example(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Leave it out for a list.")] = None,
    folder: Annotated[
        Path | None, typer.Argument(metavar="FOLDER", help="By default a folder of that name.", readable=False)
    ] = None,
) -> None:
    """Copy a bundled model and its data into a folder."""
    if name is None:
        width = max(map(len, examples.names()))
        print("\n".join(f"{known:<{width}}  {examples.describe(known)}" for known in examples.names()))
        return
    models, data = examples.copy(name, folder or name)
    note(f"Wrote {', '.join(map(str, [*models, *data]))}. To fit {'it' if len(models) == 1 else 'the first'}:")
    if len(models) == 1 and (script := examples.script(name)):
        print(shlex.join(["python", models[0].with_name(script.name).as_posix()]))
        return
    options = [word for path in data for word in ("--data", path.as_posix())]
    print(shlex.join(["jaxgibbs", "sample", models[0].as_posix(), *options, "--report", "report.html"]))


@app.command("install-r")
def install_r(
    library: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="By default, where R installs packages.", readable=False)
    ] = None,
) -> None:
    """Install the R package that runs rjags scripts on jaxgibbs."""
    from jaxgibbs.clients.r.install import install

    note(f"Installed the R package in {install(library)}. Begin a script with: jaxgibbs::use_jaxgibbs()")


def _summarise(steps: Steps, fit: object, variables: list[str] | None, csv: bool, coda: Path | None) -> None:
    with steps.step("print the summary"):
        show(jg.summary(fit, variables), csv)
    if coda:
        with steps.step(f"write the CODA files in {coda}"):
            note(f"Wrote {', '.join(path.name for path in jg.write_coda(fit, coda))} in {coda}")


def _check_convergence(steps: Steps, fit: object) -> None:
    """It comes after the table, which would scroll its warning out of sight."""
    from jaxgibbs.results import convergence

    with steps.step("check convergence"):
        convergence.check(fit)
