"""Installs the R package in a temporary library, and runs the scripts in `r/`."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import jaxgibbs
from jaxgibbs.cli import main
from jaxgibbs.clients.r.install import SOURCE

needs_r = pytest.mark.skipif(not shutil.which("R"), reason="R is not installed, so the R package is not tested")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    library = tmp_path_factory.mktemp("R library")
    with pytest.raises(SystemExit, match="0"):
        main(["install-r", "--library", str(library)])
    paths = {"R_LIBS": str(library), "PYTHONPATH": str(Path(jaxgibbs.__file__).parents[1])}

    def run(code, *options):
        """An interactive R survives errors, so the last line says whether all went well."""
        return subprocess.run(
            ["R", "--no-echo", "--vanilla", "--no-readline", *options],
            input=f"{{ {code}; cat('\\nfinished\\n') }}\n",
            cwd=Path(__file__).parent / "r",
            env=os.environ | paths,
            capture_output=True,
            text=True,
            timeout=900,
        )

    return run


def assert_finished(done):
    assert "finished" in done.stdout.splitlines(), done.stderr


def is_running(pid):
    """In a container, nothing may clear away a process that has ended."""
    try:
        os.kill(int(pid), 0)
        return not Path("/proc").is_dir() or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@needs_r
def test_the_exported_functions(run):
    assert_finished(run("source('exports.R')", "--interactive"))


@needs_r
def test_the_switch(run):
    if run("library(rjags)").returncode:
        pytest.skip("rjags is not installed, so use_jaxgibbs() is not tested")
    assert_finished(run("source('switch.R')"))


@needs_r
def test_python_ends_with_r_and_r_outlives_python(run):
    done = run("source('process.R')")
    assert done.stdout.startswith("servers"), done.stderr
    deadline = time.monotonic() + 15
    while any(map(is_running, done.stdout.split()[1:])):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@needs_r
def test_the_help_pages_match_the_code(run):
    checks = "c(format(tools::undoc('jaxgibbs')), format(tools::codoc('jaxgibbs')))"
    assert_finished(run(f"stopifnot(identical({checks}, character()))"))


def test_the_r_package_has_our_version():
    assert f"\nVersion: {jaxgibbs.__version__}\n" in (SOURCE / "DESCRIPTION").read_text()
