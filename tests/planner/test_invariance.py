"""Every rule leaves the posterior invariant, and the test of that fails when the rule is broken."""

import numpy as np
import pytest
from geweke import Experiment
from geweke_models import FAULTS, MODELS

from jaxgibbs.planner.rules import gradient


def experiment(name):
    with MODELS[name].planning():
        return Experiment(MODELS[name].code, MODELS[name].simulate, MODELS[name].plain)


@pytest.mark.parametrize("name", MODELS)
def test_a_sweep_keeps_the_joint_distribution(name):
    case, own = MODELS[name], experiment(name)
    for words in case.updates:
        assert any(words in update.title for update in own.plan.updates), own.plan
    outcome = own.run(only=case.alone)
    assert outcome.faults == 0
    assert case.alone or len(outcome.moved) == len(own.plan.joint.latents)
    assert min(outcome.moved.values()) > 0.2, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst


def test_the_relaxed_move_alone_keeps_the_joint_distribution():
    outcome = experiment("population").run(only="real numbers")
    assert min(outcome.moved.values()) > 0.1, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst


def test_the_spare_slices_keep_the_joint_distribution():
    def frozen(own, rng):
        is_block = isinstance(own, gradient.Parameters)
        return own._replace(trajectory=own.trajectory._replace(log_step=np.array(-40.0))) if is_block else own

    outcome = experiment("tethered").run(tune=frozen)
    assert min(outcome.moved.values()) > 0.9, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_error_is_caught(fault, monkeypatch):
    name, update, plant = FAULTS[fault]
    plant(monkeypatch)
    outcome = experiment(name).run(only=update)
    assert outcome.z > outcome.limit
