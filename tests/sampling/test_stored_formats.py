"""What a release has written must open and go on in every later one. Never regenerate `stored/`: add a migration."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from stored_runs import BATCH, CODE, DATA, KILLED, MONITOR, QUIET, RUN

import jaxgibbs as jg
from jaxgibbs.engine.block import Block
from jaxgibbs.engine.checkpoint import stored_header
from jaxgibbs.planner.update import Update

pytestmark = pytest.mark.filterwarnings("ignore::jaxgibbs.ModelWarning")

FIRST = Path(__file__).parents[1] / "stored" / "1"
RELEASED = pytest.mark.parametrize("folder", sorted(FIRST.parent.iterdir()), ids=lambda folder: folder.name)
PLANS = pytest.mark.parametrize("plain", [False, True], ids=["default", "plain"])
MODELS = {plain: jg.Model(CODE, DATA, plain=plain) for plain in (False, True)}
MODEL = MODELS[False]


@pytest.fixture
def copy(tmp_path):
    return lambda folder, name: Path(shutil.copy(folder / f"{name}.checkpoint", tmp_path))


@pytest.fixture
def starts(monkeypatch):
    """The values of `a` from which each step of a run begins."""
    log, advance = [], Block.advance

    def logged(block, *arguments):
        place = next(place for place in block._layout.places if place.name == "values/a/0")
        log.append(place.view(block._states)[..., 0].T.copy())
        advance(block, *arguments)

    monkeypatch.setattr(Block, "advance", logged)
    # The check of the unmonitored `z` steps a copy of the chains, which is no part of the run.
    monkeypatch.setattr("jaxgibbs.sampling.finishing.frozen_unmonitored", lambda *_: [])
    return log


def assert_begins_with(fit, earlier, draws):
    for group in ("posterior", "sample_stats"):
        for name, x in earlier[group].data_vars.items():
            np.testing.assert_array_equal(fit[group][name].values[:, :draws], x.values[:, :draws], err_msg=name)


def test_the_oldest_files_open_whole_and_go_on(copy):
    code = """model {
  for (i in 1:4) { y[i] ~ dpois(exp(a))  w[i] ~ dnorm(m, tau) }
  a ~ dnorm(0, 1)  m ~ dnorm(0, 1)  tau ~ dgamma(2, 2)
}"""
    model, fit = jg.Model(code, {"y": [1, 3, 6, 2], "w": [0.5, 1.0, -0.2, 0.8]}), jg.load(FIRST / "fit.nc")
    assert (fit.attrs["model"], fit.attrs["seed"]) == (code, 7)
    assert fit["observed_data"]["y"].values.tolist() == [1, 3, 6, 2]
    longer = model.extend(fit, 5, **QUIET)
    assert longer.attrs["draws"] == 25
    for found in (fit, longer, model.sample(20, 100, 2, seed=7, checkpoint=copy(FIRST, "run"), **QUIET)):
        for name, draws in np.load(FIRST / "draws.npz").items():
            np.testing.assert_array_equal(found["posterior"][name].values[:, :20], draws)


@RELEASED
@PLANS
def test_a_fit_goes_on_from_its_values_to_the_same_posterior(folder, plain, starts):
    fit = jg.load(folder / "finished.nc")
    longer = MODELS[plain].extend(fit, 3000, **QUIET)
    assert_begins_with(longer, fit, 40)
    np.testing.assert_array_equal(starts[0][:, 0], fit["posterior"]["a"].values[:, -1])
    found, expected = (jg.summary(x, MONITOR[:5]) for x in (longer, MODEL.sample(**RUN | {"draws": 3000, "seed": 8})))
    error = np.hypot(*(table["sd"] / np.sqrt(table["ess_bulk"]) for table in (found, expected)))
    assert (abs(found["mean"] - expected["mean"]) < 4.5 * error).all()


@RELEASED
@PLANS
def test_a_finished_checkpoint_gives_its_draws_and_stays_as_it_is(folder, plain, copy, starts):
    path, stored = copy(folder, "finished"), jg.load(folder / "finished.nc")
    fit = MODELS[plain].sample(checkpoint=path, **RUN | {"seed": None})
    assert_begins_with(fit, stored, 40)
    assert not starts and path.read_bytes() == (folder / path.name).read_bytes()
    assert_begins_with(MODELS[plain].extend(fit, 3, **QUIET), stored, 40)
    np.testing.assert_array_equal(starts[0][:, 0], stored["posterior"]["a"].values[:, -1])


@RELEASED
@PLANS
@pytest.mark.parametrize("name", ["in_warm_up", "at_a_draw", "between_draws", "extended"])
def test_a_killed_run_keeps_its_draws_and_goes_on(folder, plain, name, copy, starts):
    path, whole, model = copy(folder, name), jg.load(folder / "finished.nc"), MODELS[plain]

    def call():
        return (
            model.extend(whole, 40, checkpoint=path, **QUIET)
            if name == "extended"
            else model.sample(checkpoint=path, **RUN)
        )

    fit, kept = call(), min(max(KILLED[name][0] - 100, 0) // 2, 40)
    assert_begins_with(fit, whole, kept)
    assert fit.attrs["stopped"] == "complete" and all(np.isfinite(fit["posterior"][x]).all() for x in MONITOR)
    if name in ("at_a_draw", "extended"):
        np.testing.assert_array_equal(starts[0][:, 0], fit["posterior"]["a"].values[:, (KILLED[name][0] - 102) // 2])
    starts.clear()
    assert stored_header(path)["version"] == 2 and call()["posterior"].equals(fit["posterior"]) and not starts


@RELEASED
def test_single_precision_goes_on(folder, copy):
    fit = MODEL.sample(checkpoint=copy(folder, "float32"), precision="float32", **RUN)
    assert fit["posterior"]["a"].dtype == np.float32 and np.isfinite(fit["posterior"]["a"]).all()


@RELEASED
def test_batches_go_on(folder, copy):
    stored = jg.load(folder / "batch.nc")
    longer = MODEL.extend(stored, 200, **QUIET)
    resumed = MODEL.sample_batch(BATCH, checkpoint=copy(folder, "batch"), **RUN)
    assert_begins_with(longer, stored, 40)
    assert_begins_with(resumed, stored, 20)
    summaries = [
        MODEL.sample_batch(BATCH, summary_only=True, checkpoint=copy(folder, name), **RUN)
        for name in ("summarised", "summary_only")
    ]
    means = [fit["posterior"]["a"].mean(["chain", "draw"]) for fit in (stored, longer, resumed)]
    means += [fit["posterior_summary"]["a"].sel(statistic="mean") for fit in summaries]
    np.testing.assert_allclose(means[3], means[0])
    for fit, mean in zip((stored, longer, resumed, *summaries), means, strict=True):
        assert list(jg.failures(fit)) == [2]
        np.testing.assert_allclose(mean, [13.2, np.nan, 33.1], atol=0.5)


@RELEASED
@pytest.mark.parametrize("name", ["finished", "at_a_draw", "between_draws"])
@pytest.mark.parametrize(
    ("code", "data", "changes", "message"),
    [
        (CODE, {"x": [1, 2, 3, 4, 5, 7]}, {}, "other data"),
        (CODE, {"y": [11.2, 9.1, np.nan, 5.2, 2.8, 1.2]}, {}, "other data"),
        (CODE, {"seen": [1, 3, 5, 1, 2, 4]}, {}, "other data"),
        (CODE.replace("a + b * mean", "a - b * mean"), {}, {}, "another model"),
        (CODE.replace("psi ~ dbeta(2, 2)", "psi ~ dbeta(2, k)  k ~ dexp(1)"), {}, {}, "another model"),
        (CODE, {}, {"monitor": MONITOR[1:]}, "monitor"),
        (CODE, {}, {"thin": 1}, "thin=2, not 1"),
    ],
    ids=range(7),
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(folder, name, code, data, changes, message, copy):
    path = copy(folder, name)
    with pytest.raises(jg.ModelError, match=message):
        jg.Model(code, DATA | data).sample(checkpoint=path, **RUN | changes)
    assert path.read_bytes() == (folder / path.name).read_bytes()


def test_the_wording_of_a_plan_does_not_matter_and_a_rules_version_does(monkeypatch, tmp_path, recwarn):
    fit, whole = MODEL.sample(**RUN), MODEL.sample(**RUN | {"draws": 50})
    jg.save(fit, tmp_path / "fit.nc")
    reworded = jg.Model(CODE, DATA)
    for update in reworded.plan().updates:
        update.title += "."
    assert reworded.extend(jg.load(tmp_path / "fit.nc"), 10, **QUIET)["posterior"].equals(whole["posterior"])
    assert not [warning for warning in recwarn if warning.category is jg.ModelWarning]
    monkeypatch.setattr(Update, "version", 99)
    with pytest.warns(jg.ModelWarning, match="tuned for another plan"):
        longer = jg.Model(CODE, DATA).extend(fit, 10, **QUIET)
    assert_begins_with(longer, fit, 40)
    assert not longer["posterior"].equals(whole["posterior"])
