"""The catalogue of example models, and that each one compiles with its data."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import integrate

from jaxgibbs import examples
from jaxgibbs.errors import ModelError

MODELS = Path(__file__).resolve().parents[1] / "models"


def test_the_readme_lists_exactly_the_examples():
    listed = re.findall(r"^\| `(\w+)` \|", (MODELS / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == examples.names()
    assert {"line", "stacks_a", "stacks_f", "alligators", "ridge"} <= set(listed)


@pytest.mark.parametrize("name", examples.names())
def test_an_example_has_data_and_credits_them(name):
    assert examples.files(name)[1]
    assert re.fullmatch(r"[A-Z].*\. Data: (simulated|Brownlee \(1965\)|Agresti \(1996\))\.", examples.describe(name))


@pytest.mark.filterwarnings("error::jaxgibbs.errors.ModelWarning")  # unused data
@pytest.mark.parametrize("name", examples.names())
def test_an_example_loads_and_has_a_plan(name):
    unknown = {"capture_recapture": "phi", "hidden_markov": "stay", "mixture": "weight"}
    unknown |= {"meta_analysis": "effect", "mixed_model": "sigma", "pharmacokinetics": "Hamiltonian"}
    if examples.script(name):
        pytest.importorskip("diffrax")
    assert unknown.get(name, "beta") in str(examples.load(name).plan())


def test_the_ode_example_solves_its_equation():
    pytest.importorskip("diffrax")
    levels = runpy.run_path(str(examples.script("pharmacokinetics")))["concentrations"]
    times, point = np.array([0.5, 2, 8, 24]), np.array([9, 1.2, 0.7, 3])

    def reference(dose, ka, vmax, km):
        def slope(t, level):
            return dose * ka * np.exp(-ka * t) - vmax * level / (km + level)

        return integrate.solve_ivp(slope, (0, 24), [0], t_eval=times, rtol=1e-11, atol=1e-12).y[0].sum()

    with jax.enable_x64(True):
        value, gradient = jax.jit(jax.value_and_grad(lambda p: levels(times, *p).sum()))(point)
    differences = [(reference(*point + step) - reference(*point - step)) / 2e-4 for step in 1e-4 * np.eye(4)]
    np.testing.assert_allclose([value, *gradient], [reference(*point), *differences], rtol=1e-3)


def test_the_ode_example_is_copied_with_its_script_and_names_its_extra(tmp_path, monkeypatch):
    examples.copy("pharmacokinetics", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"model.bug", "data.json", "fit.py"}
    monkeypatch.setitem(sys.modules, "diffrax", None)
    with pytest.raises(ModelError, match=r"(?s)needs diffrax.*jaxgibbs\[ode\]"):
        examples.load("pharmacokinetics")


def test_the_stacks_models_share_one_data_file():
    for letter in "abcdef":
        model, data = examples.files(f"stacks_{letter}")
        assert (model.name, [path.name for path in data]) == (f"{letter}.bug", ["data.json"])
        assert model.parent == data[0].parent


def test_the_alligator_labels_and_totals_fit_the_counts():
    model, (path,) = examples.files("alligators")
    data, labels = json.loads(path.read_text()), json.loads(model.with_name("labels.json").read_text())
    counts = np.array(data["X"])
    assert counts.shape == tuple(len(labels[axis]) for axis in ("lakes", "sizes", "foods"))
    assert counts.sum(axis=2).tolist() == data["n"]
    assert (counts.sum(), np.sum(counts == 0)) == (219, 4)


@pytest.mark.parametrize("function", [examples.files, examples.describe, examples.load])
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("aligator", "Did you mean 'alligators'?"),
        ("Stacks", "Did you mean 'stacks_a' or 'stacks_b'"),
        ("../tests/cases/arma", "The examples are alligators, binomial"),
        ("", "The examples are"),
        (None, "The examples are"),
    ],
)
def test_an_unknown_name_gets_advice(function, name, advice):
    with pytest.raises(ModelError, match=re.escape(advice)):
        function(name)


def test_an_installed_package_uses_its_bundled_copy(tmp_path, monkeypatch):
    package = tmp_path.resolve() / "jaxgibbs"
    shutil.copytree(MODELS / "line", package / "bundled" / "line")
    shutil.copytree(MODELS / "ridge", tmp_path / "models" / "ridge")  # another package's folder of that name
    monkeypatch.setattr(examples, "__file__", str(package / "examples.py"))
    assert examples.names() == ["line"]
    assert examples.files("line")[1] == [package / "bundled" / "line" / "data.csv"]


def test_listing_the_examples_does_not_import_jax():
    code = "import sys; from jaxgibbs import examples; examples.describe('line'); print('jax' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=MODELS.parent, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "False"
