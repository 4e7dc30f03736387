"""A run that dies resumes to the same draws, and a file that is not its own is never touched."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from engine_fakes import NEVER, Chain, Groups, assert_same, settings

from jaxgibbs.engine import checkpoint
from jaxgibbs.engine import run as engine
from jaxgibbs.engine.block import Block
from jaxgibbs.engine.checkpoint import stored_header
from jaxgibbs.engine.run import run
from jaxgibbs.errors import ModelError, SamplingError

CHAIN = Chain()
BATCH = Chain([0.0, np.nan, *range(298)], breaks=[3, *[NEVER] * 298, 5])

KILLED = """
import os, signal, sys
from engine_fakes import Chain, settings
from jaxgibbs.engine import block
from jaxgibbs.engine import checkpoint
from jaxgibbs.engine import run

run.STEP_SECONDS, checkpoint.INTERVAL, checkpoint._PATIENCE = 1e-9, 0, 0
advance = block.Block.advance

def dying(self, stretch, workers):
    if stretch.first == 40:
        os.kill(os.getpid(), signal.SIGKILL)
    advance(self, stretch, workers)

block.Block.advance = dying
run.run(Chain(), settings(seed=2**80, checkpoint=sys.argv[1]))
"""


class Crash(Exception):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


@pytest.fixture
def steps(monkeypatch):
    """Saves after every sweep. The list logs where steps begin, and the run crashes once it has `steps.most`."""

    class Log(list):
        most = None

    log, advance = Log(), Block.advance

    def logged(block, stretch, workers):
        if len(log) == log.most:
            raise Crash
        log.append(stretch.first)
        advance(block, stretch, workers)

    monkeypatch.setattr(Block, "advance", logged)
    monkeypatch.setattr(engine, "STEP_SECONDS", 1e-9)
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "_PATIENCE", 0)
    monkeypatch.setattr(checkpoint.os, "fsync", lambda file: None)
    return log


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes_to_the_same_draws(path, steps):
    assert not stored_header(path)
    killed = subprocess.run([sys.executable, "-c", KILLED, path], cwd=Path(__file__).parents[1], check=False)
    assert killed.returncode == -signal.SIGKILL
    resumed = run(CHAIN, settings(seed=stored_header(path)["seed"], checkpoint=path))
    assert steps[0] == 40
    assert_same(resumed, run(CHAIN, settings(seed=2**80)))


@pytest.mark.parametrize("rewrite", [False, True])
@pytest.mark.parametrize(
    ("sampler", "changes"),
    [
        (CHAIN, {"thin": 3}),
        (CHAIN, {"until_ess": 1_000, "max_draws": 30}),
        (BATCH, {"batch": True}),
        (Groups(Chain(range(6)), [0, 2, 5], [1, 4]), {"batch": True, "until_ess": 1_000, "max_draws": 12}),
        (BATCH, {"batch": True, "summary_only": True}),
    ],
)
def test_crashes_anywhere_lose_no_work_and_change_nothing(sampler, changes, rewrite, path, steps, monkeypatch):
    if rewrite:
        monkeypatch.setattr(checkpoint, "_LEAST_REWRITE", 0)
    changes = {"draws": 6, "warmup": 8} | changes
    expected = run(sampler, settings(**changes))
    unbroken, result = list(steps), None
    steps.clear()
    while result is None:
        steps.most = len(steps) + 4
        try:
            result = run(sampler, settings(checkpoint=path, **changes))
        except Crash:
            assert len(steps) <= len(unbroken)
    assert_same(result, expected)
    assert_same(run(sampler, settings(checkpoint=path, **changes)), expected)
    assert steps == unbroken and result.stopped == expected.stopped
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("summary_only", [False, True])
def test_a_checkpoint_outlives_a_change_of_groups(summary_only, path, steps):
    whole, chosen = Chain(range(6)), {"draws": 6, "warmup": 8, "batch": True, "summary_only": summary_only}
    expected = run(whole, settings(**chosen))
    steps.clear()
    for job, most in ((Groups(whole, [0, 2, 5], [1, 3, 4]), 24), (Groups(whole, [0, 1], [2, 3], [4, 5]), 26)):
        steps.most = most
        with pytest.raises(Crash):
            run(job, settings(checkpoint=path, **chosen))
    steps.most = None
    assert_same(run(whole, settings(checkpoint=path, **chosen)), expected)
    assert min(steps[24:]) == 10  # nothing began again


def test_a_full_disk_costs_the_checkpoint_and_not_the_draws(path, steps, monkeypatch):
    expected, write, room = run(CHAIN, settings()), checkpoint.journal.write, iter(range(30, -(10**6), -1))

    def filling(file, record):
        if next(room) < 0:
            file.write(b"torn")
            raise OSError(28, "No space left on device")
        write(file, record)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.journal, "write", filling)
        result = run(CHAIN, settings(checkpoint=path))
    assert_same(result, expected)
    assert "no space left" in result.notices[0] and list(path.parent.iterdir()) == [path]
    steps.clear()
    assert_same(run(CHAIN, settings(checkpoint=path)), expected)
    assert steps[0] == 30


def test_an_extension_refuses_the_checkpoint_of_another_start(path):
    first, other = (run(Chain(rho=rho), settings()).snapshot for rho in (0.5, 0.6))
    run(CHAIN, first.settings(5, checkpoint=path), first)
    with pytest.raises(ModelError, match="from another starting point"):
        run(CHAIN, first.settings(5, checkpoint=path), other)


def test_a_torn_or_damaged_record_counts_as_never_written(path, steps):
    expected = run(CHAIN, settings(draws=5, checkpoint=path))
    whole = path.read_bytes()
    middle = len(whole) // 2
    for broken in (whole[:-1], whole[:-30], whole[:middle], whole[:middle] + b"\xff" * 9 + whole[middle + 9 :]):
        path.write_bytes(broken)
        steps.clear()
        assert_same(run(CHAIN, settings(draws=5, checkpoint=path)), expected)
        assert 0 < len(steps) < 25 and path.read_bytes() == whole


def test_superseded_states_do_not_pile_up(path, steps, monkeypatch):
    monkeypatch.setattr(checkpoint, "_LEAST_REWRITE", 0)
    result = run(CHAIN, settings(draws=100, warmup=100, checkpoint=path))
    assert path.stat().st_size < 2 * (sum(array.nbytes for array in result.arrays.values()) + 2_000)


@pytest.mark.parametrize(
    ("sampler", "changes", "message"),
    [
        (Chain([1.0]), {}, "another model or other data"),
        (CHAIN, {"seed": 2}, "seed=1, not 2"),
        (CHAIN, {"draws": 51}, "draws=50, not 51"),
        (CHAIN, {"precision": "float32"}, "precision='float64', not 'float32'"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(sampler, changes, message, path):
    run(CHAIN, settings(checkpoint=path))
    before = path.read_bytes()
    with pytest.raises(ModelError, match=message):
        run(sampler, settings(checkpoint=path, **changes))
    assert path.read_bytes() == before


@pytest.mark.parametrize("content", [b"my thesis", b"jaxgibbs checkpoint\n\xff\xff\xff\xff[1, 2]"])
def test_a_foreign_file_is_refused_and_kept(content, path):
    path.write_bytes(content)
    with pytest.raises(ModelError, match="not a jaxgibbs checkpoint"):
        run(CHAIN, settings(checkpoint=path))
    assert path.read_bytes() == content and not stored_header(path)


def test_an_unusable_path_is_refused_before_sampling(tmp_path, steps):
    with pytest.raises(ModelError, match=r"cannot write .* does not exist"):
        run(CHAIN, settings(checkpoint=tmp_path / "missing" / "run"))
    with pytest.raises(ModelError, match="it is a folder"):
        run(CHAIN, settings(checkpoint=tmp_path))
    assert not steps


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_two_runs_cannot_share_a_checkpoint(path):
    class Intruding(Chain):
        def retune(self, xp, state, number, warmup):
            with pytest.raises(ModelError, match="another run is writing"):
                run(CHAIN, settings(checkpoint=path))
            return super().retune(xp, state, number, warmup)

    assert_same(run(Intruding(), settings(checkpoint=path)), run(CHAIN, settings()))


def test_a_run_that_fails_before_its_first_save_leaves_no_file(path):
    with pytest.raises(SamplingError):
        run(Chain(breaks=0), settings(checkpoint=path))
    assert not path.exists()
