"""The showcase scripts, on short runs, against published numbers."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxgibbs as jg

SCRIPTS = Path(__file__).resolve().parents[1] / "scripts"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it

    def script(line, status=0):
        name, *options = line.split()
        monkeypatch.setattr(sys, "argv", [name, *options])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status else out

    return script


def row(text, start):
    return [float(word) for word in re.search(rf"^{start} +(.*)", text, re.MULTILINE)[1].split()]


def written():
    return sorted(path.as_posix() for path in Path().rglob("*.*"))


def test_the_stacks_sweep(run):
    out = run("sweep_stacks.py --models ac --draws 1000 --figures pictures")
    mean, _, _, mode, mle, ols = row(out, r"A +b\[1\]")
    assert mle == ols == 0.7156
    assert (mean, mode) == pytest.approx((ols, ols), abs=0.02)
    assert row(out, r"C +b\[1\]")[0] == pytest.approx(0.83, abs=0.03)
    assert row(out, "21") == pytest.approx([0.3, 0.6], abs=0.1)
    ranks = sorted([row(out, "A normal, vague"), row(out, r"C t\(4\), vague")])
    assert [rank[0] for rank in ranks] == [1, 2]
    assert ranks[1][2] == pytest.approx(ranks[0][1] - ranks[1][1], abs=0.02) and ranks[1][2] >= 0
    assert written() == ["pictures/stacks_outliers.png", "pictures/stacks_posteriors.png"]


def test_alligators_writes_nothing_unless_asked(run):
    out = run("alligators.py --draws 1000 --warmup 500")
    assert "G2 = 17.0798 on 12 degrees of freedom, p = 0.147" in out
    assert row(out, "Hancock +invertebrate")[0] == pytest.approx(-1.86, abs=0.15)
    assert row(out, "large +invertebrate")[4] == pytest.approx(-1.458 / 2, abs=0.001)
    assert written() == []


@pytest.mark.parametrize("script", ["sweep_stacks.py", "alligators.py", "gibbs_path.py"])
def test_a_folder_that_cannot_be_made_is_refused_at_once(run, script):
    Path("file").touch()
    assert run(f"{script} --figures file/pictures", status=1).startswith("Error: cannot write in")


def test_the_scalar_path_follows_the_axes_and_the_block_path_does_not(run):
    script = runpy.run_path(str(SCRIPTS / "gibbs_path.py"))
    code, _ = jg.examples.files("line")
    states = np.array([[0, 0], [1, 2], [3, 4]])
    data = {"x": [1, 2], "y": [1, 2], "tau": 1}
    stairs, jumps = (script["path_through"](jg.Model.from_file(code, data, plain=p), states) for p in (True, False))
    assert stairs.tolist() == [[0, 0], [1, 0], [1, 2], [3, 2], [3, 4]]
    assert jumps.tolist() == states.tolist()
    run("gibbs_path.py --figures . --sweeps 5")
    assert written() == ["gibbs_path.png"]
