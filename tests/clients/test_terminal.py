"""`jaxgibbs-jags`: its commands, its files, and the words and statuses that clients rely on."""

import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from jaxgibbs.clients.terminal import main
from jaxgibbs.clients.terminal.commands import Command, Reader
from jaxgibbs.clients.terminal.dumps import dump, read_dump

MODEL = """model {
  for (i in 1:4) { y[i] ~ dnorm(mu, 1) }
  mu ~ dnorm(0, 1.0E-6)
  for (j in 1:2) { for (k in 1:3) { A[j, k] <- mu + 10 * j + k } }
  gap[2] <- mu
}"""
START = "model in model.bug\ndata in data.txt\ndata in empty.txt\nset seed 1\ncompile, nchains(2)\n"
WATCH = "initialize\nupdate 100\nmonitor mu, thin(2)\nmonitor set A\nmonitor gap\nmonitor deviance\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("model.bug").write_text(MODEL)
    Path("data.txt").write_text('"y" <- c(b = 1, a = 2, d = NA, c = 6)')
    Path("empty.txt").write_text("")

    def obey(script, piped=False):
        Path("script.cmd").write_text(script)
        monkeypatch.setattr(sys, "stdin", io.StringIO(script))
        return main([] if piped else ["script.cmd"]), *capsys.readouterr()

    return obey


def read_coda(stem, chain):
    lines = np.loadtxt(f"{stem}chain{chain}.txt")
    index = map(str.split, Path(f"{stem}index{'' if chain else 0}.txt").read_text().splitlines())
    return {node: lines[int(first) - 1 : int(last)].T for node, first, last in index}


def read_table(path):
    return {node: float(value) for node, value in map(str.split, Path(path).read_text().splitlines())}


def test_a_run_writes_the_posterior_in_jags_files(run):
    status, out, err = run(
        "load vonmises\nload wiener\n"
        f"{START}{WATCH}monitor A, type(mean)\nmonitor pD\nmonitor deviance, type(mean) thin(1)\n"
        "update 2000, by(10)\ncoda *\ncoda mu, stem('one ')\nparameters to state.R, chain(2)\ndata to data.R\n"
        "samplers to samplers.txt\nmonitors to means.R, type(mean)\nupdate 0\nmodel clear\nexit\nnonsense"
    )
    assert (status, err) == (0, "")
    assert out.split()[3] == "4.3.1"
    assert "vonmises: file not found" in out and "wiener: ok" in out
    assert out.endswith("\nUpdating 0\nDeleting model\n")
    assert not re.search("error|fail|can't", out, re.IGNORECASE)
    coda, cells = read_coda("CODA", 2), [f"A[{j},{k}]" for k in (1, 2, 3) for j in (1, 2)]
    assert list(coda) == ["mu", *cells, "gap[2]", "deviance"]
    (iterations, mu), every = coda["mu"], coda["gap[2]"][1]
    assert iterations.tolist() == list(range(101, 2101, 2))
    assert mu.tolist() == every[::2].tolist() == read_coda("one ", 2)["mu"][1].tolist()
    assert abs(mu.mean() - 3) < 5 * (3 * mu.size) ** -0.5
    assert abs(3 * mu.var() - 1) < 5 * (2 / mu.size) ** 0.5
    np.testing.assert_allclose(coda["A[2,1]"][1], every + 21, rtol=1e-13)
    assert read_table("CODAtable2.txt")["A[1,3]"] == pytest.approx(every.mean() + 13)
    assert list(read_table("CODAtable0.txt")) == ["y[1]", "y[2]", "y[4]"]
    np.testing.assert_allclose(
        read_coda("CODA", 0)["pD"][1], 1.5 * (every - read_coda("CODA", 1)["gap[2]"][1]) ** 2, atol=1e-10
    )
    state = read_dump("state.R")
    assert list(state) == [".RNG.name", ".RNG.state", "mu", "y"]
    assert state["mu"] == pytest.approx(every[-1], rel=1e-13)
    assert np.isnan(state["y"]).tolist() == [True, True, False, True]
    np.testing.assert_array_equal(read_dump("data.R")["y"], [1, 2, np.nan, 6])
    assert read_dump("means.R")["A"].shape == (2, 3, 2)
    assert re.fullmatch(r"1\tjaxgibbs::.*\tmu\n", Path("samplers.txt").read_text())


def test_initial_values_add_up_and_can_be_set_again(run):
    for name, text in {"a": "mu <- 5", "b": "y <- c(NA, NA, 1, NA)", "c": "mu <- -7"}.items():
        Path(name).write_text(text)
    script = "inits in a\nparameters in b, chain(2)\nparameters to given, chain(2)\ninitialize\nparameters to start\n"
    assert run(f"{START}{script}parameters in c, chain(2)\nparameters to one\nparameters to two, chain(2)")[0] == 0
    assert list(read_dump("given")) == ["mu", "y"]
    assert [read_dump(name)["mu"] for name in ("start", "one", "two")] == [5, 5, -7]


def test_a_state_from_jags_may_hold_a_node_under_two_names(run):
    Path("state.R").write_text("`gap` <- \nc(NA,1.5)\n`mu` <- \n1.5")
    assert run(f"{START}parameters in state.R\ninitialize\nparameters to start")[0] == 0
    assert read_dump("start")["mu"] == 1.5


def test_monitors_that_never_coincide_keep_their_own_iterations(run):
    script = "initialize\nmonitor mu, thin(5)\nmonitor A\nmonitor deviance\nupdate 2\nmonitor gap, thin(5)\n"
    script += "update 1\nmonitor clear deviance\ncoda A, stem(A)\nmonitor clear A\nupdate 10\ncoda *"
    assert run(START + script)[0] == 0
    coda = read_coda("CODA", 1)
    assert (coda["mu"][0].tolist(), coda["gap[2]"][0].tolist()) == ([1, 6, 11], [3, 8, 13])
    first = read_coda("A", 1)["A[1,1]"][1] - 11
    np.testing.assert_allclose([coda["mu"][1][0], coda["gap[2]"][1][0]], first[[0, 2]])


def test_a_failed_write_keeps_the_old_files_and_the_draws(run):
    Path("CODAindex.txt").write_text("old")
    Path("CODAchain2.txt").mkdir()
    status, out, err = run(f"{START}{WATCH}monitor nu\nupdate 4\ncoda *\nparameters to state.R\nupdate 0\nmodel clear")
    assert (status, Path("CODAindex.txt").read_text(), Path("CODAchain1.txt").exists()) == (1, "old", False)
    assert "Failed to set trace monitor for nu" in err
    assert "Updating 0" not in out
    folder = re.search("The draws so far are in (.*)", err)[1]
    assert read_coda(f"{folder}/CODA", 2)["mu"][0].tolist() == [101, 103]
    assert Path("state.R").exists()


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("model in absent.bug", "cannot read absent.bug"),
        ("model in data.txt", "data.txt, line 1"),
        ("data in model.bug", "model.bug, line 1"),
        ("updat 10", "The form is: update N"),
        ("update 1e2", "syntax error"),
        ("update 10", "there is no model"),
        ("model in model.bug\ninitialize", "has not been compiled"),
        ("cd absent", "cannot go to the folder absent"),
        ("run script.cmd", "beyond the limit"),
    ],
)
def test_an_error_stops_the_script_with_the_words_that_runjags_waits_for(run, script, said, piped):
    status, out, err = run(f"{script}\nlist modules", piped)
    assert (status, out.endswith("Deleting model\n"), "Modules" in out) == (1, True, False)
    assert err.startswith("Error: ")
    assert said in err


def test_at_a_keyboard_an_error_stops_only_its_own_command(run, monkeypatch, capsys):
    class Keyboard(io.StringIO):
        def isatty(self):
            return True

    Path("faulty.cmd").write_text("nonsense\nlist modules")
    monkeypatch.setattr(sys, "stdin", Keyboard("nonsense\nrun faulty.cmd\nlist modules\n"))
    assert main([]) == 0
    assert capsys.readouterr().out.count("Modules") == 1


def test_system_is_refused(run):
    status, _, err = run("system touch made")
    assert (status, "system is refused" in err, Path("made").exists()) == (1, True, False)


def test_checking_a_model_and_its_data_does_not_load_jax(run):
    code = "import sys; from jaxgibbs.clients.terminal import main; sys.exit(main([]) or 'jax' in sys.modules)"
    script = "load glm\nmodel in model.bug\ndata in data.txt\nexit\n"
    assert subprocess.run([sys.executable, "-c", code], input=script, text=True, capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ('model in "a #1, b.bug" # why', ("model in", "a #1, b.bug", {})),
        ("data  in <../d.R> /* c */", ("data in", "../d.R", {})),
        (r"inits in 'C:\a b\i.R',chain( 2 )", ("parameters in", r"C:\a b\i.R", {"chain": "2"})),
        ("monitor set b[1:2, 3], type(mean) thin(5)", ("monitor", "b[1:2, 3]", {"type": "mean", "thin": "5"})),
        ("monitor settled", ("monitor", "settled", {})),
        ("monitor clear.sky", ("monitor", "clear.sky", {})),
        ('coda *, stem("a (1)/out")', ("coda", "*", {"stem": "a (1)/out"})),
        ("coda *,stem(sim.1/CODA)\r\n", ("coda", "*", {"stem": "sim.1/CODA"})),
    ],
)
def test_commands_are_read(line, wanted):
    assert Reader().command(line) == Command(*wanted)


def test_a_comment_runs_over_lines():
    reader = Reader()
    read = [reader.command(line) for line in ("pwd /* it's", "exit", "# */ dir", 'set factory "a::B" off, type(rng)')]
    assert [command and command.words for command in read] == ["pwd", None, "dir", "set factory"]


def test_a_dump_keeps_every_digit_and_has_the_extents_that_jags_reads(tmp_path):
    values = {"A": np.array([[1 / 3, np.nan, 10.05], [1e-300, -np.inf, 20.0]]), "n": np.array(2.0)}
    (tmp_path / "dump").write_text(text := dump(values))
    assert ".Dim = c(2L,3L)" in text
    np.testing.assert_equal(read_dump(str(tmp_path / "dump")), values)
