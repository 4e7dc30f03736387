"""The tutorial's code runs, and its own assertions hold."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"


def test_the_tutorial_runs(capsys):
    blocks, names = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL), {}
    for block in blocks:
        exec(compile(block, str(PAGE), "exec"), names)
    assert names["mle"].converged and names["mode"].converged
    assert "Maximum likelihood: converged" in capsys.readouterr().out
