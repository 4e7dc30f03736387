"""Executables are reused within and between processes, and no state of the cache folder harms a run."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgibbs.backend import cache, one_kernel, programs, waiting
from jaxgibbs.backend import compile as compiling
from jaxgibbs.backend.compile import _lower, compiled, precision_scope

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(3.0)

USERS_CACHE = """
import jax, numpy as np
from jaxgibbs.backend.compile import _lower, compiled
before = dict(jax.config.values)
assert compiled(lambda x: x + 1, np.float32(1))(np.float32(1)) == 2
assert dict(jax.config.values) == before
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGIBBS_CACHE_DIR", str(tmp_path / "cache"))
    programs.recent.programs.clear()
    with precision_scope("float64"):
        yield tmp_path / "cache"


def as_a_new_process():
    """Compiles and calls one program with nothing left in memory."""
    programs.recent.programs.clear()
    np.testing.assert_array_equal(compiled(lambda x: x * 3 + 1, X)(X), [1, 4, 7])


def test_an_identical_program_is_compiled_once():
    threads = []
    compiled(lambda x: x + 2, X, while_compiling=lambda: threads.append(threading.current_thread()))
    assert compiled(lambda y: y + 2, X, while_compiling=lambda: threads.append(None))(X)[1] == 3
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_programs_that_only_look_alike_stay_apart():
    assert compiled(lambda a, b: a, X, X)(X, -X)[1] == 1
    assert compiled(lambda a, b: b, X, X)(X, -X)[1] == -1
    for value in (1.0, 2.0):
        table = np.full(5_000, value) * np.arange(5_000)
        for constant in (table, jnp.asarray(table)):
            assert compiled(lambda x, c=constant: (x[1] * c)[1], X)(X) == value


def test_an_unknown_option_is_dropped(monkeypatch):
    monkeypatch.setitem(compiling.CPU_OPTIONS, "xla_cpu_option_of_the_past", True)
    as_a_new_process()


def test_operations_that_fit_no_single_kernel_compile_quietly(capfd):
    def function(x):
        return jnp.sort(x.at[x.astype(int)].add(-2 * x)) + jnp.linalg.cholesky(jnp.diag(x + 1))[0, 0]

    np.testing.assert_array_equal(compiled(function, X)(X), [-1, 0, 1])
    assert capfd.readouterr().err == ""


def test_scatters_and_conditionals_keep_their_values_inside_one_kernel(capfd):
    def step(number, carry):
        x, table, index = carry
        x = x.at[index].add(x[index % 3] + 1) + jax.grad(lambda y: (y[index % 3] ** 2).sum())(x) / 8
        table = table.at[:, index].add(1.0, mode="clip").at[index[:2], index[1:3]].set(x[:2]).at[1].set(x)
        x = x + jax.lax.cond(number % 2 == 0, lambda: jnp.diagonal(table).sum(), lambda: jnp.zeros(()))
        return jax.lax.switch(number, [jnp.negative, jnp.cos, jnp.sin], x), table, index

    def function(count, *carry):
        return jax.lax.fori_loop(0, count, step, carry)

    arguments = (4, X, np.zeros((3, 3)), np.array([2, 0, 2, 7, -1]))
    executable = compiled(function, *arguments)
    for found, expected in zip(executable(*arguments), jax.jit(function)(*arguments), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert not one_kernel.NEEDED or one_kernel.lower(
        lambda f, rules: _lower(jax.jit(f).trace(*arguments), rules), function, arguments
    )
    assert capfd.readouterr().err == ""


def test_arguments_that_xla_finds_unused_do_no_harm():
    def function(x, sliced_away, empty, count):
        return jax.lax.fori_loop(0, count, lambda _, x: x + jnp.concatenate([x, sliced_away, empty])[:3], x)

    arguments = (X, X + 1, np.zeros(0), 2)
    np.testing.assert_array_equal(compiled(function, *arguments)(*arguments), 4 * X)


def test_the_folder_is_hit_and_repaired(folder, capfd):
    as_a_new_process()
    (entry,) = folder.iterdir()
    written = entry.stat().st_ino
    as_a_new_process()
    assert entry.stat().st_ino == written
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-5], whole[:100] + bytes(8) + whole[108:]):
        entry.write_bytes(damaged)
        as_a_new_process()
        assert cache.Folder(folder).get(entry.stem) is not None
    jax.jit(lambda x: x - 5)(X)
    assert list(folder.iterdir()) == [entry] and capfd.readouterr().err == ""


def test_an_unusable_folder_is_done_without(folder, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    folder.write_text("a file")
    as_a_new_process()
    folder.unlink()
    monkeypatch.setattr(cache.os, "replace", refuse)  # permissions would not stop root
    as_a_new_process()
    assert not list(folder.iterdir())


def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2_500)
    store = cache.Folder(tmp_path)
    (tmp_path / "notes.txt").write_bytes(bytes(5_000))
    for age, key in enumerate("ab"):
        store.put(key, bytes(1_000))
        os.utime(tmp_path / f"{key}.jaxgibbs", (age, age))
    store.get("a")
    store.put("c", bytes(1_000))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "notes"]
    monkeypatch.setattr(cache, "MOST_ENTRIES", 2)
    os.utime(tmp_path / "c.jaxgibbs", (0, 0))
    store.put("d", b"")
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "d", "notes"]


def test_concurrent_writers_never_show_half_an_entry(tmp_path):
    def write_and_read(byte):
        cache.Folder(tmp_path).put("key", bytes([byte]) * 100_000)
        return cache.Folder(tmp_path).get("key")

    with ThreadPoolExecutor(4) as pool:
        assert all(value == value[:1] * 100_000 for value in pool.map(write_and_read, range(40)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_the_default_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGIBBS_CACHE_DIR", "")
    assert cache.folder() is None
    monkeypatch.delenv("JAXGIBBS_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "jaxgibbs").mkdir(mode=0o777)
    assert cache.folder().stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(cache.os, "getuid", lambda: -2)
    assert cache.folder() is None


def test_the_users_own_cache_is_kept(folder, tmp_path):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "own")}
    subprocess.run([sys.executable, "-c", USERS_CACHE], env=environment, check=True)
    assert list((tmp_path / "own").iterdir()) and not folder.exists()


def test_a_long_compilation_is_announced_and_a_short_one_is_not(monkeypatch):
    heard = threading.Event()
    with waiting.listening(heard.set):
        monkeypatch.setattr(waiting, "PATIENCE", 3600)
        compiled(lambda x: x - 1, X)
        assert not heard.is_set()
        monkeypatch.setattr(waiting, "PATIENCE", 0)
        compiled(lambda x: x - heard.wait(60) - 1, X)
    assert heard.is_set()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_no_entry_is_read_that_another_user_could_have_written(tmp_path, monkeypatch):
    store, entry = cache.Folder(tmp_path), tmp_path / "key.jaxgibbs"
    store.put("key", b"code")
    assert store.get("key") == b"code"
    for mode in (0o620, 0o602):
        entry.chmod(mode)
        assert store.get("key") is None
    entry.chmod(0o600)
    entry.rename(tmp_path / "other.jaxgibbs")
    assert store.get("other") is None
    entry.symlink_to(tmp_path / "other.jaxgibbs")
    assert store.get("key") is None
    entry.unlink()
    os.mkfifo(entry)
    assert store.get("key") is None
    assert not cache._is_trusted(os.stat_result((0o100600, 0, 0, 1, os.getuid() + 1, 0, 0, 0, 0, 0)))
