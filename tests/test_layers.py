"""Imports run one way, wherever they stand and however they are written."""

import ast
import graphlib
import importlib
from pathlib import Path

import pytest

import jaxgibbs

ROOT = Path(jaxgibbs.__file__).parent
ORDER = """limits errors closed_form language backend numerics mcmc library graph compiler analysis initialize results
io engine planner compiled optimize predict plots sampling studies model examples clients pyjags cli __main__""".split()  # noqa: SIM905
MODEL = {"language", "library", "graph", "compiler", "analysis", "initialize"}
BLIND = {"engine": MODEL, "mcmc": MODEL, "numerics": MODEL, "graph": {"language"}}
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def imported(module, text):
    """The package's modules that a text imports: in functions, for type checking and relatively too."""
    for node in ast.walk(ast.parse(text)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = ["jaxgibbs", *module.split(".")][: -node.level] if node.level else []
            names = [".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names]
        for parts in (name.split(".")[1:] for name in names if name.startswith("jaxgibbs.")):
            homes = (".".join(parts[:k]) + end for k in range(len(parts), 0, -1) for end in ("", ".__init__"))
            yield from [home for home in homes if home in MODULES][:1]


IMPORTS = {name: set(imported(name, path.read_text(encoding="utf-8"))) for name, path in MODULES.items()}


@pytest.mark.parametrize(
    "text",
    [
        "import jaxgibbs.graph.nodes",
        "from jaxgibbs.graph import nodes as n",
        "def f():\n    from jaxgibbs.graph.nodes import Node",
        "if TYPE_CHECKING:\n    from ..graph.nodes import Node",
    ],
)
def test_every_form_of_import_is_seen(text):
    assert list(imported("engine.run", text)) == ["graph.nodes"]


@pytest.mark.parametrize("part", sorted({name.split(".")[0] for name in MODULES} - {"__init__"}))
def test_a_part_imports_only_those_before_it(part):
    found = {other.split(".")[0] for name in MODULES if name.split(".")[0] == part for other in IMPORTS[name]}
    assert found <= set(ORDER[: ORDER.index(part) + 1]) - BLIND.get(part, set())


def test_no_modules_import_each_other_in_a_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_a_rule_imports_no_other_rule_nor_the_policy():
    found = {other for name in MODULES if name.startswith("planner.rules.") for other in IMPORTS[name]}
    assert {name for name in found if name.startswith("planner.")} == {
        f"planner.{name}" for name in ("candidate", "redraw", "update")
    }


def test_every_module_imports():
    for name in MODULES.keys() - {"__main__"}:
        assert importlib.import_module(f"jaxgibbs.{name}".removesuffix(".__init__")).__name__.startswith("jaxgibbs")
