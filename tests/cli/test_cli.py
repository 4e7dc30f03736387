"""The command, run in this process so that JAX is imported once."""

import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import typer

import jaxgibbs as jg
from jaxgibbs import cli
from jaxgibbs.cli import arguments
from jaxgibbs.results.fit import make_fit

ROOT = Path(__file__).resolve().parents[2]
LINE = "line/model.bug --data line/data.csv"


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def table(self):
        return pd.read_csv(io.StringIO(self.out), index_col=0)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds the example `line`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
    jg.examples.copy("line", "line")

    def command(line):
        with pytest.raises(SystemExit) as stop:
            cli.main(shlex.split(line))
        return Done(stop.value.code, *capsys.readouterr())

    return command


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def least_squares():
    data = pd.read_csv("line/data.csv")
    return jg.closed_form.ols(data["x"], data["y"])


@pytest.mark.parametrize("line", ["--help", "sample --help", "--version", "example", "check models/line/model.bug"])
def test_help_and_the_syntax_check_import_no_jax(line):
    command = [sys.executable, "-X", "importtime", "-m", "jaxgibbs", *line.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout and "typer" in done.stderr
    assert not re.search(r"\| +(jax|numpy|pandas|matplotlib)$", done.stderr, re.MULTILINE)


def test_sample_prints_the_posterior_and_its_files_give_it_back(run):
    done = run(f"sample {LINE} --monitor alpha,beta --monitor sigma --out fit.nc --coda a/b --csv")
    assert done.status == 0 and list(done.table.index) == ["alpha", "beta", "sigma"]
    np.testing.assert_allclose(done.table["mean"][:2], least_squares().coefficients, atol=0.03)
    assert run("summary fit.nc --csv").out == done.out
    assert run("summary fit.nc --variables beta").out.split()[10::10] == ["beta"]
    chains = [np.loadtxt(f"a/b/CODAchain{k}.txt")[:, 1].reshape(3, -1) for k in (1, 2, 3, 4)]
    np.testing.assert_allclose(np.mean(chains, axis=(0, 2)), done.table["mean"])
    seed = re.search(r"--seed \d+", done.err)[0]
    assert run(f"sample {LINE} --monitor alpha,beta,sigma --csv {seed}").out == done.out


def test_settings_reach_the_fit_and_warnings_are_plain_lines(run):
    Path("start.json").write_text('{"alpha": 1}')
    settings = "--draws 20 --warmup 30 --thin 2 --seed 5 --inits start.json --set spare=1"
    done = run(f"sample {LINE} {settings} --out fit.nc")
    fit = jg.load("fit.nc")
    assert (fit["posterior"]["beta"].shape, *map(fit.attrs.get, ("warmup", "thin", "seed"))) == ((4, 20), 30, 2, 5)
    assert done.status == 0 and done.out.startswith("node") and "Warning" not in done.out
    assert re.search(r"^Warning: .*spare", done.err, re.MULTILINE)
    assert re.search(r"^Warning: the draws may not", done.err, re.MULTILINE)
    assert ".py" not in done.err
    assert "draws may not" not in run(f"sample {LINE} {settings} --no-check-convergence").err


@pytest.mark.parametrize("draws", [0, 50])
def test_an_interrupted_run_keeps_its_draws_if_it_has_any(run, monkeypatch, draws):
    fit = make_fit({"posterior/alpha": np.arange(2.0 * draws).reshape(2, draws)}, {"stopped": "interrupted"})
    monkeypatch.setattr(jg.Model, "sample", lambda *_, **__: fit)
    done = run(f"sample {LINE} --seed 1 --out fit.nc")
    assert done.status == 130 and Path("fit.nc").exists() == ("alpha" in done.out) == bool(draws)


def test_a_text_column_names_the_rows(run):
    Path("m.bug").write_text(
        "model { for (i in 1:N) { y[i] ~ dnorm(u[lake[i]], 100) }\n for (j in 1:2) { u[j] ~ dnorm(0, 0.001) } }"
    )
    Path("d.csv").write_text("lake;y\nTrafford;5,5\nLake George;1,5\n")
    means = run("sample m.bug --data d.csv --set N=2 --seed 1 --csv").table["mean"]
    assert means.to_dict() == pytest.approx({"u[Lake George]": 1.5, "u[Trafford]": 5.5}, abs=0.02)


def test_optimize_gives_least_squares_and_fails_without_a_maximum(run):
    done = run(f"optimize {LINE} --kind mle --fix tau=2 --csv")
    assert done.status == 0
    np.testing.assert_allclose(done.table.iloc[:, 0][["alpha", "beta"]], least_squares().coefficients, rtol=1e-5)
    Path("m.bug").write_text("model { y ~ dbern(ilogit(a))\n a ~ dnorm(0, 1) }")
    done = run("optimize m.bug --set y=1 --kind mle")
    assert done.status == 1 and "Error: no regular maximum (unbounded)" in done.err


def test_check_and_graph(run):
    model = jg.examples.load("line")
    assert "syntax is correct" in run("check line/model.bug").out
    assert run(f"check {LINE}").out == f"{model.plan()}\n"
    assert "slice" in run(f"check {LINE} --plain").out
    assert run(f"graph {LINE}").out == model.graph().dot
    assert run(f"graph {LINE} --out g.svg").out == ""
    assert Path("g.svg").read_text() == run(f"graph {LINE} --format svg").out == model.graph().svg


def test_example_prints_a_command_that_works_and_never_overwrites(run):
    done = run("example stacks 'my models'")
    assert len(list(Path("my models").glob("*.bug"))) == 6
    assert run(done.out.replace("jaxgibbs sample", "check").partition("--report")[0]).status == 0
    assert run("example stacks 'my models'").status == 0
    Path("line/data.csv").write_text("mine")
    Path("line/model.bug").unlink()
    before = contents()
    done = run("example line")
    assert done.status == 1 and "data.csv exists" in done.err and contents() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out nowhere/fit.nc", "does not exist"),
        ("--report line", "is a folder"),
        ("--checkpoint nowhere/run", "does not exist"),
        ("--coda line/data.csv/coda", "data.csv is a file"),
        ("--out line/../line/data.csv", "is an input"),
        ("--report line/model.bug", "is an input"),
        ("--report link", "is an input"),
        ("--inits CODAindex.txt --coda .", "is an input"),
        ("--out same --report same", "is the file of --out"),
        ("--out same --coda same", "is the folder of --coda"),
        ("--out results.csv", "does not write .csv"),
        (f"--coda {'x' * 300}/coda", "cannot write"),
    ],
)
def test_a_bad_output_is_refused_before_sampling(run, monkeypatch, options, message):
    monkeypatch.setattr(jg.Model, "sample", lambda *_, **__: pytest.fail("it sampled"))
    os.link("line/data.csv", "link")
    Path("CODAindex.txt").write_text("alpha <- 1")
    before = contents()
    done = run(f"sample {LINE} {options}")
    assert (done.status, done.out, contents()) == (1, "", before)
    assert message in done.err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("check line/modle.bug", 1, "Did you mean"),
        ("check line", 1, "cannot read line"),
        ("check line/data.csv", 1, "data.csv, line 1"),
        ("sample line/model.bug", 1, "Give y in the data"),
        ("sample line/model.bug --data line/model.bug", 1, "model.bug"),
        (f"sample {LINE} --draws 0", 1, "draws must be"),
        (f"sample {LINE} --monitor alpah", 1, "alpha"),
        (f"sample {LINE} --inits none.json", 1, "cannot read none.json"),
        (f"sample {LINE} --max-draws 5", 1, "until_ess"),
        (f"sample {LINE} --draws many", 2, "--draws"),
        (f"sample {LINE} --drawz 5", 2, "--drawz"),
        (f"check {LINE} --set N", 1, "N=21"),
        (f"check {LINE} --set N=1 --set N=2", 1, "twice"),
        (f"check {LINE} --set y=1", 1, "given twice"),
        (f"graph {LINE} --out g.png", 1, ".svg or .dot"),
        (f"optimize {LINE} --kind best", 2, "mle"),
        ("summary line/data.csv", 1, "not a fit"),
        ("example lien", 1, "Did you mean 'line'"),
        ("example line line/data.csv", 1, "is a file"),
    ],
)
def test_a_mistake_gives_a_message(run, line, status, message):
    done = run(line)
    assert (done.status, done.out) == (status, "")
    assert message in done.err and "Error: " in done.err


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("21", 21),
        (" -1e-3", -0.001),
        ("NA", np.nan),
        ("1:3", [1, 2, 3]),
        ("c(1, 2)", [1, 2]),
        ("[[1],[2]]", [[1], [2]]),
    ],
)
def test_set_reads_numbers_and_arrays(text, value):
    np.testing.assert_array_equal(arguments.assignments([f"n.obs={text}"], "--set")["n.obs"], value)


@pytest.mark.parametrize("text", ["1+1", "1,5", "1 5", "two", "1; M <- 2", '[1], "y": [2]', "open('made', 'w')", "[1"])
def test_set_never_evaluates(run, text):
    done = run(f"check {LINE} --set {shlex.quote(f'N={text}')}")
    assert done.status == 1 and "--set N: cannot read" in done.err and not Path("made").exists()


def test_the_reference_names_every_option_and_its_commands_run(run):
    page = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    for name, command in typer.main.get_command(cli.app).commands.items():
        assert f"## `{name}`" in page
        assert not [flag for option in command.params for flag in option.opts if flag[0] == "-" and flag not in page]
    for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        for line in block.splitlines():
            done = run(line.removeprefix("jaxgibbs "))
            assert done.status == 0, (line, done.err)
    assert "data:image/png" in Path("report.html").read_text(encoding="utf-8")


QUICK = f"sample {LINE} --draws 50 --warmup 10 --seed 1"


@pytest.mark.parametrize("fault", [RuntimeError("broken"), MemoryError(), jg.ModelError("broken"), KeyboardInterrupt()])
@pytest.mark.parametrize("broken", ["save", "write_coda", "summary", "report", "check"])
def test_no_step_after_sampling_costs_the_others(run, monkeypatch, broken, fault):
    from jaxgibbs.results import convergence

    def step(name):
        def call(*arguments):
            called.append(name)
            if name == broken:
                raise fault
            return pd.DataFrame({"r_hat": [1.0]}) if name == "summary" else []

        return call

    called, fit = [], make_fit({"posterior/a": np.ones((2, 5))}, {"stopped": "finished"})
    owners = {"save": jg, "summary": jg, "write_coda": jg, "report": jg.Model, "check": convergence}
    for name, owner in owners.items():
        monkeypatch.setattr(owner, name, step(name))
    monkeypatch.setattr(jg.Model, "sample", lambda *arguments, **options: fit)
    done = run(f"{QUICK} --out fit.nc --coda coda --report r.html --csv")
    assert called == list(owners) and ("r_hat" in done.out) == (broken != "summary")
    status, message = (130, "Interrupted") if isinstance(fault, KeyboardInterrupt) else (1, "Error: cannot ")
    assert done.status == status and done.err.count(message) == 1


def test_a_full_disk_leaves_the_table_and_the_older_files(run):
    pytest.importorskip("resource")
    Path("fit.nc").write_text("older")
    before = contents()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    command = [sys.executable, "-B", "-c", f"{limit}; from jaxgibbs.cli import main; main()"]
    options = shlex.split(f"{QUICK} --out fit.nc --coda new/coda")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([*command, *options], capture_output=True, text=True, env=environment)
    assert done.returncode == 1 and "r_hat" in done.stdout and "Traceback" not in done.stderr
    assert re.findall(r"Error: cannot write (\S+): file too large", done.stderr) == [
        "fit.nc",
        "new/coda/CODAchain1.txt",
    ]
    assert contents() == before


def test_by_fits_each_data_set_of_a_long_table(run):
    data = pd.read_csv("line/data.csv")
    pd.concat([data.assign(site="all"), data[2:].assign(site="late")]).to_csv("long.csv", index=False)
    done = run("sample line/model.bug --data long.csv --by site --warmup 50 --seed 1 --csv")
    slopes = done.table.query("node == 'beta'")
    assert list(slopes.index) == ["all", "late"]
    for (_, row), own in zip(slopes.iterrows(), (data, data[2:]), strict=True):
        assert row["median"] == pytest.approx(np.polyfit(own["x"], own["y"], 1)[0], abs=6 * row["mcse"])
    assert "cannot go with --by" in run("sample line/model.bug --data long.csv --by site --report r.html").err


def test_predict_finds_the_number_of_new_rows(run):
    Path("m.bug").write_text("model { for (i in 1:N) { y[i] ~ dnorm(b * x[i], 1.0E6) }  b ~ dnorm(0, 1) }")
    jg.save(make_fit({"posterior/b": np.full((1, 50), 2.0)}, {}), "fit.nc")
    pd.DataFrame({"x": [3, 4, 5]}).to_csv("new.csv", index=False)
    done = run("predict m.bug fit.nc --set N=2 --set x=1:2 --set 'y=c(2,4)' --new new.csv --csv")
    assert done.table["mean"].to_dict() == pytest.approx({"y[1]": 6, "y[2]": 8, "y[3]": 10}, abs=0.01)


def test_predict_by_gives_each_data_set_its_own_new_rows(run):
    Path("m.bug").write_text("model { for (i in 1:N) { y[i] ~ dnorm(b * x[i], 1.0E6) }  b ~ dnorm(0, 1) }")
    pd.DataFrame({"lab": [*"aabb"], "x": [1, 2, 1, 2], "y": [2, 4, -1, -2]}).to_csv("old.csv", index=False)
    pd.DataFrame({"lab": [*"bab"], "x": [3, 4, 5]}).to_csv("new.csv", index=False)
    constants = {"observed_data/y": np.array([[2.0, 4], [-1, -2]])}
    slopes = {"posterior/b": np.tile([2.0, -1], (1, 50, 1))}
    jg.save(make_fit(slopes, {}, batch=True, constants=constants, batched=constants, datasets=["a", "b"]), "fit.nc")
    command = "predict m.bug fit.nc --data old.csv --by lab --csv"
    assert list(run(f"{command} --new new.csv").table["mean"]) == pytest.approx([8, -3, -5], abs=0.01)
    assert list(run(f"{command} --new-set x=3").table["mean"]) == pytest.approx([6, -3], abs=0.01)


def test_study_takes_the_size_of_the_model_from_its_grid(run):
    Path("m.bug").write_text("model { for (i in 1:N) { y[i] ~ dnorm(m, 1) }  m ~ dnorm(0, 1) }")
    done = run("study m.bug --truth m=9 --design 'N=c(2,8)' --null m=7 --replicates 200 --warmup 20 --draws 200 --csv")
    assert done.table["bias"].to_dict() == pytest.approx({2: -3, 8: -1}, abs=0.15)  # the prior is worth one case
    assert done.table.loc[8, "power"] > 0.7


def test_optimize_integrates_out_the_named_effects(run):
    Path("m.bug").write_text("model { for (i in 1:2) { y[i] ~ dnorm(s * z[i], 1); z[i] ~ dnorm(0, 1) } s ~ dexp(1) }")
    done = run("optimize m.bug --set y=[3,-3] --kind marginal --latent z --csv")
    assert done.status == 0 and "AIC" in done.err and "Integrated out exactly: z" in done.err
    np.testing.assert_allclose(done.table.iloc[:, 0]["s"], np.sqrt(8), rtol=1e-5)
