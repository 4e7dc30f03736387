"""Imports run one way."""

import ast
from pathlib import Path

import pytest

import jaxgibbs

ROOT = Path(jaxgibbs.__file__).parent
LAYERS = [
    {"errors", "limits"},
    {"language"},
    {"kernels", "closed_form"},
    {"library"},
    {"graph"},
    {"compiler"},
    {"program"},
    {"analysis"},
    {"io", "results"},
    {"engine"},
    {"planner", "extensions"},
    {"compiled"},
    {"estimate", "kernel", "batch"},
    {"comparison", "predict"},
    {"sampling"},
    {"model"},
    {"examples"},
    {"cli"},
    {"__init__", "__main__"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}
BLIND = {"engine": {"language", "library", "graph", "compiler", "program"}, "graph": {"language"}}


def imported(node):
    """The top-level parts of the package that a module imports when it runs."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "jaxgibbs":
        yield from node.module.split(".")[1:2] or [alias.name for alias in node.names if alias.name in HEIGHT]
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


@pytest.mark.parametrize("part", sorted({path.relative_to(ROOT).parts[0] for path in ROOT.rglob("*.py")}))
def test_a_part_imports_nothing_above_it(part):
    files = [ROOT / part] if part.endswith(".py") else (ROOT / part).rglob("*.py")
    name = part.removesuffix(".py")
    found = {other for path in files for other in imported(ast.parse(path.read_text(encoding="utf-8")))}
    assert {other for other in found if HEIGHT[other] > HEIGHT[name]} == set()
    assert found & BLIND.get(name, set()) == set()
