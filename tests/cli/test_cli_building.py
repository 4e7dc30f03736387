"""The options that say how a model is built."""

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


def test_the_data_block_has_a_seed_of_its_own(run):  # noqa: F811
    Path("m.bug").write_text("data { y ~ dnorm(0, 1) } model { y ~ dnorm(m, 1e12)  m ~ dnorm(0, 1) }")
    options = ["--seed 1", "--seed 2", "--seed 1 --data-seed 5", "--seed 2 --data-seed 5"]
    runs = [run(f"sample m.bug --draws 20 --csv {own}") for own in options]
    unset, again, seeded, same = (done.table["mean"]["m"] for done in runs)
    assert (unset, seeded) == pytest.approx((again, same), abs=1e-4) and abs(unset - seeded) > 1e-2
    assert ["--data-seed" in done.err for done in runs] == [True, True, False, False]
