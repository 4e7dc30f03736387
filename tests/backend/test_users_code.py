"""A user's code has no fingerprint, even under a name of the standard library, as an edit to it would go unseen."""

import importlib.util
import statistics
import sys

from jaxgibbs.backend.fingerprint import fingerprint


def test_a_module_that_hides_one_of_pythons_own(tmp_path, monkeypatch):
    (tmp_path / "wave.py").write_text("def height(x):\n    return 2 * x\n")
    spec = importlib.util.spec_from_file_location("wave", tmp_path / "wave.py")
    monkeypatch.setitem(sys.modules, "wave", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert fingerprint(module.height) is None
    assert fingerprint([statistics.mean, sys.exit, statistics.NormalDist])


def test_a_class_that_belongs_to_no_module():
    curve = type("Curve", (), {"__module__": "builtins", "__call__": lambda self, x: 2 * x})
    assert fingerprint(curve()) is None
