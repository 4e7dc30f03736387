"""The statistics of draws against NumPy and ArviZ, on the host and as a JAX program."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats

from jaxgibbs.results import statistics as module
from jaxgibbs.results.ranks import rank
from jaxgibbs.results.statistics import DIAGNOSTICS, QUANTILES, statistics, statistics_of_each

NAMES = ("mean", "sd", *QUANTILES, *DIAGNOSTICS)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def varied(chains, length):
    """Cells of many kinds, with the axes (chain, draw, cell)."""
    rng = np.random.default_rng(length)
    ar = [signal.lfilter([1], [1, -rho], rng.normal(size=(chains, length))) for rho in (0, -0.8, 0.5, 0.8, 0.95, 1)]
    x, each = ar[2], np.arange(chains)[:, None]
    tied = [np.round(x), np.round(ar[4] / 4), x > 1, x > -2.5, np.maximum(x, 0), np.repeat(x, 3, axis=1)[:, :length]]
    return np.stack([*ar, *tied, np.exp(3 * x), x + each, x * (1 + each), 1e6 + x], axis=-1, dtype=float)


def reference(x):
    """Of one cell. ArviZ has no R-hat for one chain, and no diagnostics for under four draws."""
    with np.errstate(all="ignore"):
        found = [x.mean(), x.std(ddof=1), *np.quantile(x, list(QUANTILES.values()))]
        if x.shape[1] < 4 or x.min() == x.max():
            return [*found, *[np.nan] * 4]
        found += [array_stats.mcse(x), array_stats.ess(x), array_stats.ess(x, method="tail", prob=(0.05, 0.95))]
        return [*found, array_stats.rhat(x) if len(x) > 1 else np.nan]


def odd_cells():
    x = np.repeat(varied(4, 101)[:, :, 2:3], 8, axis=2)
    x[..., 0], x[..., 1], x[..., 2], x[2, 50, 3] = 0.1, np.inf, np.nan, np.nan
    x[..., 4] = np.array([[0.1], [0.1], [0.1], [0.7]])
    x[0, :3, 5], x[1, :30, 6], x[..., 7] = np.inf, -np.inf, np.where(x[..., 7] > -0.5, np.inf, x[..., 7])
    return x


@pytest.mark.parametrize("shape", [(4, 1000), (3, 301), (1, 200), (1, 7), (2, 4), (2, 5), (2, 11), (20, 18), (2, 3)])
def test_every_statistic_is_that_of_arviz(shape):
    x = varied(*shape)
    found, expected = statistics(x, NAMES), np.array([reference(cell) for cell in np.moveaxis(x, 2, 0)]).T
    rows = slice(None) if shape[0] > 1 else slice(-1)
    assert_allclose(found[rows], np.where(expected > 1e14, np.inf, expected)[rows], rtol=1e-8, atol=1e-13)


def test_one_chain_is_compared_between_its_halves():
    x = varied(2, 500)[:1, :, :1]
    assert statistics(x, ["r_hat"]) < 1.01 and statistics(x + (np.arange(500) < 250)[:, None], ["r_hat"]) > 1.1


def test_constants_undefined_draws_and_infinities():
    x = odd_cells()
    found = dict(zip(NAMES, statistics(x, NAMES), strict=True))
    table = np.array(list(found.values())).T
    for row, value in zip(table, (0.1, np.inf), strict=False):
        assert_array_equal(row, [value, 0, *[value] * 5, *[np.nan] * 4])
    assert np.isnan(table[2:4]).all() and found["r_hat"][4] == np.inf
    assert_array_equal(found["mean"][5:], [np.inf, -np.inf, np.inf])
    assert found["q2.5"][6] == -np.inf and found["median"][7] == np.inf and np.isnan(found["mcse"][5:]).all()
    for cell in (5, 6):  # ranks and quantiles cannot tell an infinite draw from a huge one
        expected = reference(np.nan_to_num(x[..., cell], posinf=1e100, neginf=-1e100))
        assert_allclose(table[cell, [3, 4, 5, 8, 9, 10]], np.take(expected, [3, 4, 5, 8, 9, 10]))


@pytest.mark.parametrize("unit", [2.0**-700, 2.0**700])
def test_the_unit_does_not_matter(unit):
    x = varied(2, 60)
    assert_allclose(statistics(x * unit, NAMES), statistics(x, NAMES) * np.array([unit] * 8 + [1] * 3)[:, None])


def test_draws_that_differ_in_their_last_bits_are_ranked_exactly():
    rng = np.random.default_rng(0)
    steps = rng.integers(-300, 300, (4, 257))
    x = np.stack([1 + steps[0] * 2.0**-52, -3 + steps[1] * 2.0**-48, steps[2] * 5e-324, np.copysign(0, steps[3])])
    x[:, ::9] = rng.normal(size=x[:, ::9].shape)
    nearly_whole = np.where(steps == 7, 1e-30, steps % 5 - 2.0)
    nearly_whole[0, 1] = 1e-30
    for series in (x, steps / 1, steps % 5 - 2.5, nearly_whole):
        at, scores = rank(series)
        assert_array_equal(at(np.arange(257)), np.sort(series))
        assert_allclose(scores, stats.norm.ppf((stats.rankdata(series, axis=1) - 3 / 8) / (257 + 1 / 4)), atol=1e-12)


@pytest.mark.parametrize("cells", [1, 5, 40])
def test_pieces_and_threads_change_no_digit(monkeypatch, cells):
    x = np.concatenate([varied(4, 101), odd_cells()], axis=2)
    expected = statistics(x, NAMES).T
    monkeypatch.setattr(module, "_PIECE", 404 * cells)
    arrays = [x[None, :, :, :1], np.moveaxis(x.reshape(4, 101, 8, 3), 2, 0), x[None, :, :, :0], x[None]]
    tables = statistics_of_each(arrays, NAMES, threads=3)
    assert_array_equal(np.concatenate([t.reshape(-1, len(NAMES)) for t in tables]), [expected[0], *expected, *expected])


@pytest.mark.parametrize(("dtype", "length", "tolerance"), [("float64", 101, 1e-8), ("float32", 100, 2e-3)])
def test_a_jax_program_gives_the_same_without_a_loop(dtype, length, tolerance):
    x = np.concatenate([varied(4, 101)[..., :-1], odd_cells()], axis=2)[:, :length].astype(dtype)
    batch = np.stack([x, -x])
    with jax.enable_x64(True):
        lowered = jax.jit(jax.vmap(lambda draws: statistics(draws, NAMES))).lower(batch)
        found = lowered.compile()(batch)
    assert found.dtype == dtype and "stablehlo.while" not in lowered.as_text()
    assert_allclose(found, statistics(batch, NAMES), rtol=tolerance, atol=tolerance / 100)


def test_a_summary_imports_neither_arviz_nor_scipy_stats():
    script = """
import sys, numpy as np, xarray as xr
sys.modules.update(dict.fromkeys(["arviz", "arviz_stats", "scipy.stats", "scipy.fft"]))
from jaxgibbs.results.summary import summary
draws = xr.Dataset({"a": (("chain", "draw"), np.arange(400.0).reshape(2, -1))})
assert summary(xr.DataTree.from_dict({"posterior": draws})).notna().all(axis=None)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
