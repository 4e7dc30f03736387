"""The command's --dialect."""

from pathlib import Path

import pytest
from test_cli import run  # noqa: F401


@pytest.mark.parametrize("command", ["sample --draws 20", "check", "optimize", "graph"])
def test_every_command_that_builds_a_model_takes_a_dialect(run, command):  # noqa: F811
    Path("m.bug").write_text("model { for (i in 1 : n - 1) { y[i] ~ dbern(p) }  p ~ dbeta(1, 1) }")
    line = f"{command} m.bug --set n=3 --set 'y=c(1,0)' --dialect"
    assert run(f"{line} winbugs").status == 0
    done = run(f"{line} jags")
    assert done.status == 1 and "when i = 0" in done.err
    assert run(f"{line} stan").status == 2
