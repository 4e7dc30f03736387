"""A few of the comparisons that scripts/random_models.py makes by the hundred, and a check of their power."""

import collections
import runpy
from pathlib import Path

import numpy as np
import pytest
from model_generator import RESPONSES, generate

import jaxgibbs as jg

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "random_models.py"))


@pytest.mark.parametrize("seed", range(2 * len(RESPONSES)))
def test_densities_match_the_interpreter_and_a_start_is_found(seed):
    assert list(SCRIPT["faults"](seed, collections.Counter())) == []


def test_a_wrong_density_is_caught():
    case = generate(0)
    model = jg.Model(case.code.replace("dnorm", "dlogis"), case.data)
    assert "log density" in next(SCRIPT["density_faults"](case, model))


def test_the_default_plan_agrees_with_the_plain_one():
    case = generate(25)
    models = (jg.Model(case.code, case.data, plain=plain) for plain in (False, True))
    draws = [SCRIPT["our_sampler"](case, model)(1, seed) for seed, model in enumerate(models)]
    assert SCRIPT["discrepancies"](*draws).max() < 1


def test_the_comparison_sees_a_small_shift_or_stretch():
    a, b = np.random.default_rng(1).normal(size=(2, 4, 1500, 3))
    ratios = SCRIPT["discrepancies"](a, b * [1, 1, 1.15] + [0, 0.15, 0])
    assert (ratios > 1).tolist() == [False, True, True]
