"""What a release has written must open in every later one. Never regenerate `stored/`: add a migration."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxgibbs as jg

CODE = """model {
  for (i in 1:4) { y[i] ~ dpois(exp(a))  w[i] ~ dnorm(m, tau) }
  a ~ dnorm(0, 1)  m ~ dnorm(0, 1)  tau ~ dgamma(2, 2)
}"""
DATA = {"y": [1, 3, 6, 2], "w": [0.5, 1.0, -0.2, 0.8]}
QUIET = {"progress": False, "check_convergence": False}
RUN = {"draws": 20, "warmup": 100, "chains": 2, "seed": 7, **QUIET}
RELEASED = sorted((Path(__file__).parent / "stored").iterdir())


def assert_holds_the_stored_draws(fit, folder):
    for name, draws in np.load(folder / "draws.npz").items():
        np.testing.assert_array_equal(fit["posterior"][name].values[:, : RUN["draws"]], draws)


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_a_stored_fit_opens_whole_and_extends(folder):
    fit = jg.load(folder / "fit.nc")
    assert_holds_the_stored_draws(fit, folder)
    assert (fit.attrs["model"], fit.attrs["seed"]) == (CODE, RUN["seed"])
    assert fit["observed_data"]["y"].values.tolist() == DATA["y"]
    longer = jg.Model(CODE, DATA).extend(fit, 5, **QUIET)
    assert_holds_the_stored_draws(longer, folder)
    assert longer.attrs["draws"] == RUN["draws"] + 5


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_a_stored_checkpoint_gives_its_draws(folder, tmp_path):
    copy = shutil.copy(folder / "run.checkpoint", tmp_path)
    assert_holds_the_stored_draws(jg.Model(CODE, DATA).sample(checkpoint=copy, **RUN), folder)
