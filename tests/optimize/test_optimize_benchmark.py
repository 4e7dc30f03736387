"""Every row of the closed-form benchmark, on its small problems."""

import importlib.util
import sys
from pathlib import Path

import pytest

pytest.importorskip("statsmodels")
pytest.importorskip("sklearn")

_spec = importlib.util.spec_from_file_location(
    "benchmark_closed_form", Path(__file__).parents[2] / "scripts" / "benchmark_closed_form.py"
)
benchmark = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(benchmark)


@pytest.mark.parametrize("title", benchmark.QUICK)
def test_agrees_with_an_independent_implementation(title):
    rows = list(benchmark.QUICK[title]())
    assert rows
    assert [row for row in rows if not row.passed] == []


@pytest.mark.parametrize(("error", "status"), [(0.0, 0), (2.0, 1), (float("nan"), 1)])
def test_exit_status(error, status):
    assert benchmark.run({"case": lambda: iter([benchmark.Row("method", "reference", error, 1.0, 0.0)])}) == status
