"""The examples in the docs run as written."""

import re
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore::jaxgibbs.ModelWarning")
@pytest.mark.parametrize(("page", "printed"), [("api.md", "top "), ("batch.md", "y[5] is inf")])
def test_the_examples_run(page, printed, capsys):
    text = (Path(__file__).parent.parent / "docs" / page).read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert printed in capsys.readouterr().out


def run_page(page):
    names = {}
    text = (Path(__file__).parent.parent / "docs" / page).read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


@pytest.mark.parametrize("page", ["samplers.md", "migrating.md"])
def test_the_examples_hold_their_own_assertions(page):
    assert "model" in run_page(page)


def test_the_example_rule_samples_the_posterior(monkeypatch):
    import jaxgibbs as jg
    from jaxgibbs.planner import policy

    monkeypatch.setattr(policy, "STAGES", (run_page("extending.md")["random_walks"],))
    model = jg.Model("model { m ~ dnorm(0, 1)  y ~ dnorm(m, 1) }", {"y": 2})
    row = jg.summary(model.sample(draws=5000, seed=1, progress=False)).loc["m"]
    assert "random walk" in str(model.plan())
    assert abs(row["mean"] - 1) < 5 * row["mcse"]
