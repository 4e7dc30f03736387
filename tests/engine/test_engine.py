"""The engine on a known chain: what is kept, what draws depend on, faults, batches and stopping."""

import gc
import io
import json
import signal
import weakref

import jax
import numpy as np
import pytest
from engine_fakes import NEVER, Chain, Groups, assert_same, settings

from jaxgibbs.backend import machine
from jaxgibbs.engine import cores, geometry
from jaxgibbs.engine import run as engine
from jaxgibbs.engine.block import Block
from jaxgibbs.engine.run import Snapshot, lower_for, run
from jaxgibbs.engine.statistics import STATISTICS, summarise
from jaxgibbs.errors import DataError, ModelError, SamplingError

CHAIN = Chain()


@pytest.fixture(params=["loop", "vmap"])
def lanes(request, monkeypatch):
    monkeypatch.setenv("JAXGIBBS_LANES", request.param)


@pytest.fixture
def single_sweeps(monkeypatch):
    monkeypatch.setattr(engine, "STEP_SECONDS", 1e-9)


def interrupt_after(monkeypatch, steps, presses=1):
    advance, left = Block.advance, iter(range(steps - 1, -(10**6), -1))

    def pressing(*arguments):
        advance(*arguments)
        if next(left) == 0:
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Block, "advance", pressing)


@pytest.mark.parametrize(("draws", "warmup", "thin"), [(1, 0, 1), (7, 5, 3), (20_000, 100, 1), (2, 3, 5_000)])
def test_keeps_every_thin_th_sweep_after_warm_up(draws, warmup, thin, lanes):
    result = run(CHAIN, settings(draws=draws, warmup=warmup, thin=thin))
    assert result.arrays["predictive/u"].shape == (3, draws, 1, 1, 2)
    assert (result.arrays["stats/count"][:, :, 0] == warmup + thin * np.arange(1, draws + 1)).all()
    assert (result.stopped, result.draws, result.failures) == ("complete", draws, {})


def test_draws_have_the_law_of_the_chain_and_independent_streams():
    arrays = run(CHAIN, settings(draws=20_000, chains=4)).arrays
    x, u = arrays["posterior/x"][:, :, 0, 0], arrays["predictive/u"][:, :, 0, 0, 0]
    innovations = (x[:, 1:] - 0.5 * x[:, :-1]) / np.sqrt(0.75)
    streams = np.concatenate([innovations[:, 1:], innovations[:, :-1], u[:, 2:], u[:, 1:-1]])
    np.testing.assert_allclose(np.cov(streams), np.eye(16), atol=0.04)


def test_one_trace_serves_all_settings_and_the_sampler_can_die(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)  # so that no chains share registers
    sampler = Chain()
    for changes in ({}, {"draws": 3_000, "thin": 2}, {"chains": 70, "warmup": 0}, {"chains": 1, "seed": 10**40}):
        run(sampler, settings(**changes))
    assert sampler.traces == 1
    alive = weakref.ref(sampler)
    del sampler
    gc.collect()
    assert alive() is None


def test_retunes_at_the_windows_over_all_chains(lanes):
    sampler = Chain()
    pooled = run(sampler, settings(warmup=20)).arrays["stats/pooled"]
    assert sampler.retuned == [5, 10, 20]
    assert np.ptp(pooled) == 0 and pooled[0, 0, 0] != 0


def test_draws_depend_on_the_seed_and_not_on_threads_or_steps(monkeypatch):
    chosen = settings(chains=5, thin=3)
    expected = run(CHAIN, chosen)
    for threads, seconds in (("1", 0.3), ("3", 1e-9), ("7", 1e-4)):
        monkeypatch.setenv("JAXGIBBS_THREADS", threads)
        monkeypatch.setattr(engine, "STEP_SECONDS", seconds)
        assert_same(run(CHAIN, chosen), expected)
    seeds = (0, 1, 2**32 + 1, 2**64 + 1)
    assert len({run(CHAIN, settings(seed=seed)).arrays["posterior/x"][0, 0, 0, 0] for seed in seeds}) == 4


def test_vmap_gives_the_draws_of_the_loop(monkeypatch):
    expected = run(CHAIN, settings())
    monkeypatch.setenv("JAXGIBBS_LANES", "vmap")
    monkeypatch.setattr(geometry, "_DEVICE_LANES", 2)  # fewer than the chains
    for name, array in run(CHAIN, settings()).arrays.items():
        np.testing.assert_allclose(array, expected.arrays[name], atol=1e-12)


def test_float32_agrees_and_the_users_configuration_stays():
    before = dict(jax.config.values)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        single = run(Chain([3.0]), settings(draws=4_000, precision="float32")).arrays["posterior/x"]
    assert single.dtype == np.float32 and run(CHAIN, settings()).arrays["posterior/x"].dtype == np.float64
    assert (single.mean(), single.std()) == pytest.approx((3, 1), abs=0.05)
    assert dict(jax.config.values) == before


@pytest.mark.parametrize(("platform", "dtype"), [("cuda", "f64"), ("tpu", "f32")])
def test_lowers_for_accelerators_without_host_callbacks(platform, dtype):
    exported = lower_for(Chain([0.0, 1.0]), platform)
    text = exported.mlir_module()
    assert exported.platforms == (platform,) and f"x{dtype}>" in text and "stablehlo.custom_call" not in text


def test_a_fault_is_diagnosed_where_it_arose(lanes):
    with pytest.raises(SamplingError, match="data set 0 broke after 8 sweeps"):
        run(Chain(breaks=7), settings())
    drawn = run(CHAIN, settings()).arrays["predictive/u"][0, 9, 0, 0, 0]
    with pytest.raises(SamplingError, match=f"report 30 of data set 0 drew {drawn:.6f}"):
        run(Chain(spoils=30, breaks=40), settings())
    with pytest.raises(DataError, match="no start"):
        run(Chain([np.nan]), settings())


def test_a_report_that_is_not_kept_cannot_fail(single_sweeps):
    assert run(Chain(spoils=10), settings()).stopped == "complete"
    assert run(Chain(spoils=21), settings(thin=2)).stopped == "complete"


def test_failures_in_a_batch_leave_the_others_undisturbed(lanes):
    healthy = run(Chain([0.0, 1, 2, 3, 4]), settings(batch=True))
    sampler = Chain([np.nan, 1, 2, 3, 4], breaks=[NEVER, NEVER, 7, NEVER, NEVER], spoils=[NEVER] * 3 + [25, NEVER])
    result = run(sampler, settings(batch=True))
    assert [str(result.failures[d])[:16] for d in result.failures] == [
        "no start in 0",
        "data set 2 broke",
        "report 25 of dat",
    ]
    for name, array in result.arrays.items():
        assert np.isnan(array[:, :, [0, 2, 3]]).all()
        np.testing.assert_array_equal(array[:, :, [1, 4]], healthy.arrays[name][:, :, [1, 4]])
    assert np.ptp(healthy.arrays["predictive/u"][0, 0, :, 0, 0]) > 0


def test_summary_only_works_block_by_block():
    sampler = Chain([*range(599), np.nan])
    full = run(sampler, settings(batch=True))
    sampler.started.clear()
    result = run(sampler, settings(batch=True, summary_only=True))
    assert sampler.started == [256, 256, 88] and not result.arrays and list(result.failures) == [599]
    expected = summarise(np.moveaxis(full.arrays["posterior/x"], 2, 0))
    for index, statistic in enumerate(STATISTICS):
        np.testing.assert_array_equal(result.summary["posterior/x"][statistic], expected[:, index])
    np.testing.assert_allclose(result.summary["posterior/x"]["mean"][:599, 0], np.arange(599), atol=0.7)


def test_statistics_agree_with_numpy_and_arviz():
    from arviz_stats.base import array_stats

    noise = np.random.default_rng(0).normal(size=(4, 503))
    sticky = noise[:, 2:] + noise[:, 1:-1] + noise[:, :-2]
    scaled, shifted = sticky * np.arange(1, 5)[:, None], sticky + np.arange(4)[:, None]
    series = [sticky, np.exp(sticky), sticky > 1, scaled, shifted, np.diff(noise)[:, 1:]]
    table = summarise(np.stack([*series, 0 * sticky + 2, sticky * np.nan], -1)[None])[0]
    for one, found in zip(np.array(series, float), table.T, strict=False):
        moments = [one.mean(), one.std(ddof=1), *np.quantile(one, [0.025, 0.25, 0.5, 0.75, 0.975])]
        np.testing.assert_allclose(found[:-2], moments, atol=1e-12)
        assert found[-2] == pytest.approx(array_stats.ess(one, chain_axis=0, draw_axis=1), rel=0.02)
        assert found[-1] == pytest.approx(array_stats.rhat(one, chain_axis=0, draw_axis=1), abs=1e-3)
    np.testing.assert_array_equal(table[:, -2], [2, 0, 2, 2, 2, 2, 2, np.nan, np.nan])
    assert np.isnan(table[:, -1]).all()


def test_an_extension_continues_the_very_same_run():
    sampler = Chain([0.0, 1, np.nan], breaks=[NEVER, 25, NEVER])
    first = run(sampler, settings(draws=10, thin=2, batch=True, seed=2**70))
    stored = first.snapshot.to_arrays()
    assert all(array.dtype.kind in "biuf" for array in stored.values()) and json.dumps(first.snapshot.metadata)
    snapshot = Snapshot.from_arrays(stored)
    more = run(sampler, snapshot.settings(15), resume=snapshot)
    whole = run(sampler, snapshot.settings(25, burn_in=0))
    for name, array in whole.arrays.items():
        np.testing.assert_array_equal(np.concatenate([first.arrays[name], more.arrays[name]], 1), array)
    assert list(more.failures) == [1, 2] and isinstance(more.failures[2], DataError)
    assert_same(run(sampler, snapshot.settings(15), resume=snapshot), more)


def test_a_damaged_snapshot_is_refused():
    stored = run(CHAIN, settings()).snapshot.to_arrays()
    for broken in ({"float64_0": stored["float64_0"][:, :2]}, {"float64_0": stored["float64_0"][..., :1]}):
        with pytest.raises(ModelError, match="damaged"):
            Snapshot.from_arrays(stored | broken)
    for lost in stored:
        with pytest.raises(ModelError, match="damaged"):
            Snapshot.from_arrays({name: x for name, x in stored.items() if name != lost})


@pytest.mark.parametrize("summary_only", [False, True])
def test_a_data_sets_draws_do_not_depend_on_its_group(summary_only, lanes):
    whole, chosen = Chain(range(6)), settings(batch=True, summary_only=summary_only)
    expected, found = run(whole, chosen), run(Groups(whole, [0, 2, 5], [1, 4]), chosen)
    expected, x = (
        result.summary["posterior/x"]["mean"] if summary_only else np.moveaxis(result.arrays["posterior/x"], 2, 0)
        for result in (expected, found)
    )
    np.testing.assert_allclose(np.delete(x, 3, 0), np.delete(expected, 3, 0), atol=1e-12)
    assert np.isnan(x[3]).all() and list(found.failures) == [3]


@pytest.mark.parametrize(("steps", "kept"), [(10, 0), (30, 3)])
def test_ctrl_c_keeps_the_draws_so_far(steps, kept, monkeypatch, single_sweeps):
    whole = run(CHAIN, settings(draws=8, thin=3))
    interrupt_after(monkeypatch, steps)
    part = run(CHAIN, settings(draws=8, thin=3))
    assert (part.stopped, part.draws, part.snapshot.sweeps) == ("interrupted", kept, steps)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    rest = run(CHAIN, part.snapshot.settings(8 - kept), resume=part.snapshot)
    for name, array in whole.arrays.items():
        np.testing.assert_array_equal(np.concatenate([part.arrays[name], rest.arrays[name]], 1), array)


def test_a_second_ctrl_c_raises(monkeypatch):
    interrupt_after(monkeypatch, 1, presses=2)
    with pytest.raises(KeyboardInterrupt):
        run(CHAIN, settings())


@pytest.mark.parametrize("summary_only", [False, True])
def test_ctrl_c_in_a_batch_keeps_the_finished_data_sets(summary_only, monkeypatch, single_sweeps):
    interrupt_after(monkeypatch, 9)
    result = run(Chain(range(300)), settings(draws=4, warmup=2, chains=1, batch=True, summary_only=summary_only))
    means = result.summary["stats/count"]["mean"] if summary_only else result.arrays["stats/count"].mean((0, 1))
    assert (result.stopped, result.snapshot, list(result.failures)) == ("interrupted", None, list(range(256, 300)))
    assert (means[:256] == 4.5).all() and np.isnan(means[256:]).all()


def test_until_ess_stops_at_the_target_or_the_cap():
    sampler = Chain(rho=0.9)
    result = run(sampler, settings(until_ess=500))
    table = summarise(np.moveaxis(result.arrays["posterior/x"], 2, 0))[0]
    assert result.stopped == "ess_reached" and 500 <= table[-2].min() < 1_500 and table[-1].max() <= 1.01
    assert_same(result, run(sampler, settings(draws=result.draws)))
    capped = run(sampler, settings(until_ess=500, max_draws=120))
    assert (capped.stopped, capped.draws) == ("cap_reached", 120)
    assert run(sampler, settings(until_ess=1, draws=2)).draws >= 4  # fewer say nothing about convergence


def test_a_request_that_cannot_fit_is_refused_before_any_work(monkeypatch):
    sampler = Chain(range(1_000))
    with pytest.raises(ModelError, match=r"(?s)need 4,800.0 TB.*1,000 data sets.*largest is x.*summary_only"):
        run(sampler, settings(draws=10**9, chains=100, batch=True))
    assert not sampler.started
    monkeypatch.setattr(machine, "free_memory", lambda: 10**8)
    with pytest.raises(ModelError, match=r"need 144 MB .* 100 MB is free"):
        run(CHAIN, settings(draws=10**6))


@pytest.mark.skipif(not machine.Path("/proc/self/cgroup").exists(), reason="needs control groups")
def test_a_control_groups_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / limit).write_text("5000\n")
        (tmp_path / limit).with_name("memory.stat").write_text("anon 1000\ntotal_rss 1000\nfile 3000\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    assert machine.free_memory() == 4_000


@pytest.mark.parametrize(
    "changes",
    [
        *({"draws": value} for value in (-1, 1.5, "10", True, None, float("nan"), 2**31)),
        *({"until_ess": value} for value in (0, "many", float("inf"))),
        {"warmup": -1},
        {"chains": 0},
        {"thin": 0},
        {"seed": -1},
        {"precision": "float16"},
        {"checkpoint": 3},
        {"max_draws": 100},
        {"max_draws": 10, "until_ess": 100},
        {"summary_only": True, "until_ess": 100},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(changes):
    with pytest.raises(ModelError, match=next(iter(changes))):
        settings(**changes)


def test_settings_take_whole_numbers_of_any_type():
    chosen = settings(draws=1e3, chains=np.int8(2))
    assert (repr(chosen.draws), repr(chosen.chains)) == ("1000", "2")


def test_the_environment_sets_the_threads(monkeypatch):
    monkeypatch.setenv("JAXGIBBS_THREADS", "5")
    assert cores() == 5
    monkeypatch.setenv("JAXGIBBS_THREADS", "all")
    with pytest.raises(ModelError, match="JAXGIBBS_THREADS"):
        cores()


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_the_bar_shows_on_a_terminal_only(terminal, progress, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    assert_same(run(CHAIN, settings(progress=progress)), run(CHAIN, settings()))
    assert "100%" in stream.getvalue() if terminal and progress else stream.getvalue() == ""
