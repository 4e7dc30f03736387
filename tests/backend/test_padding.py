"""No program reads outside a padded array. The input lies between unreadable pages, so one that did would die."""

import ctypes
import mmap
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxgibbs.backend.compile import compile_only, compiled, precision_scope
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf

# The size of the result, the size of the operand, and where it starts.
SHAPES = [
    (24, 5, 2),
    (64, 9, 40),
    (65, 2, 1),
    (500, 5, 2),
    (1238, 5, 2),
    (1238, 40, 100),
    (1238, 256, 700),
    (4001, 7, 0),
]


def fenced(count):
    """An array that ends where readable memory does."""
    page, protect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
    memory = mmap.mmap(-1, 33 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert (
        protect(ctypes.c_void_p(start), 16 * page, 0) == protect(ctypes.c_void_p(start + 17 * page), 16 * page, 0) == 0
    )
    array = np.frombuffer(memory, np.float64, count, 17 * page - 64 * -(-count // 8))
    array[:] = np.arange(count)
    placed = jax.device_put(array, may_alias=True)
    assert placed.unsafe_buffer_pointer() == array.ctypes.data
    return placed


def check(total, count, start):
    x, inner, after = fenced(count), 0.5 - 0.005 * np.arange(count), total - count - start
    whole, weights = Leaf("whole", total), Leaf("weights", count)
    terms = g.apply("-", 0.5, g.apply("*", 0.005, weights))
    product = g.apply("*", terms, g.take(whole, start + np.arange(count)))

    def pads(x):
        def padded(config):
            return lax.pad(0.5 - 0.005 * x, 0.0, [config])

        return (
            padded((start, after, 0)),
            padded((start, total, 1)),
            padded((-1, total, 0)),
            2 * padded((start, after, 0)) + 1,
        )

    def nodes(x):
        gradient = jax.grad(lambda q: Evaluator.traced({whole: q, weights: x})(product).sum())(jnp.zeros(total))
        return gradient, Evaluator.traced({weights: x})(g.concat([terms, g.literal(0, total)]))

    spaced = np.stack([inner, 0 * inner], axis=1).ravel()[:-1]
    plain = np.pad(inner, (start, after))
    expected = [
        plain,
        np.pad(spaced, (start, total)),
        np.pad(inner[1:], (0, total)),
        2 * plain + 1,
        plain,
        np.pad(inner, (0, total)),
    ]
    for found, right in zip([*compiled(pads, x)(x), *jax.jit(nodes)(x)], expected, strict=True):
        np.testing.assert_allclose(found, right, atol=1e-15)


@pytest.mark.skipif(sys.platform != "linux" or jax.default_backend() != "cpu", reason="needs mprotect and a CPU")
def test_a_pad_reads_only_its_operand():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU masks its pads")
def test_no_arithmetic_is_fused_into_a_short_pad():
    """With enough of it the loop is not unrolled, and under AVX-512 a gradient has come out wrong."""
    program = compile_only(lambda x: lax.pad(x / (1 + x), np.float32(0), [(2, 0, 0)]), np.ones(2, np.float32))
    with_pads = [own for own in program.as_text().split("\n}") if " pad(" in own]
    assert with_pads and not any(" divide(" in own for own in with_pads)


if __name__ == "__main__":
    with precision_scope("float64"):
        for shape in SHAPES:
            check(*shape)
