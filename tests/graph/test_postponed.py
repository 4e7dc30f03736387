"""Sums of a large batch's data take no memory until they are read, and are then what NumPy gives."""

import tracemalloc

import jax
import numpy as np
import pytest

from jaxgibbs.backend.compile import cast, precision_scope
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.nodes import Constant

SHAPE = 500, 1000


def test_the_weights_of_a_bernoulli_density_are_no_copies_of_the_data():
    data = np.random.default_rng(1).integers(0, 2, SHAPE).astype(float)
    y = Constant(data)
    assert y.finite and y.range.whole
    tracemalloc.start()
    weights = g.apply("+", g.apply("neg", y), g.apply("neg", g.apply("-", 1, y)))
    weights = g.value_of(g.take(weights, np.arange(SHAPE[1])[::-1]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 2
    np.testing.assert_array_equal(weights, np.full(SHAPE, -1.0))


@pytest.mark.parametrize("last", [3.0, 0.5, np.nan, np.inf, -np.inf])
def test_values_and_their_properties_are_those_of_the_stored_array(last):
    rng = np.random.default_rng(1)
    data, row, column = (rng.integers(0, 9, shape).astype(float) for shape in (SHAPE, SHAPE[1], (SHAPE[0], 1)))
    data[-1, -1] = last
    node, expected = Constant(data), data
    for _ in range(4):  # so that the chain is also cut
        node = g.apply("-", Constant(column), g.apply("+", node, Constant(row)))
        stored = Constant(expected := column - (expected + row))
        assert (node.range, node.finite) == (stored.range, stored.finite)
        assert (node.reads_infinity, node.has_zero) == (stored.reads_infinity, stored.has_zero)
        np.testing.assert_array_equal(node.value, expected)


@pytest.mark.parametrize("last", [3.0, 200.0, 0.5, 2.0**24 + 1, np.nan, np.inf])
def test_selections_and_sums_reach_a_device_as_if_they_were_stored(last):
    rng = np.random.default_rng(1)
    data, at = rng.integers(0, 9, SHAPE).astype(float), rng.permutation(SHAPE[1])
    data[-1, -1] = last
    y = Constant(data)
    rest = g.apply("-", 2.0**24, y)  # float32 gets it wrong if it first rounds the largest y
    nodes = [g.take(y, at), rest, g.take(rest, at), g.apply("+", y, g.apply("-", 1, y))]
    values = [data[:, at], 2.0**24 - data, 2.0**24 - data[:, at]]
    with np.errstate(invalid="ignore"):
        values.append(data + (1 - data))
    arguments = Arguments(nodes)
    with precision_scope("float32"):
        own = jax.tree.map(cast, arguments.shared | {name: x[-1] for name, x in arguments.batched.items()})
        traced = list(map(Evaluator.traced({}, arguments, own), nodes))
    for node, expected, found in zip(nodes, values, traced, strict=True):
        stored = Constant(expected)
        assert (node.range, node.finite, node.has_zero) == (stored.range, stored.finite, stored.has_zero)
        np.testing.assert_array_equal(Evaluator.on_host({}, [0, -1])(node), expected[[0, -1]], strict=True)
        np.testing.assert_array_equal(found, expected[-1].astype(np.float32), strict=True)
    if last == 3:
        assert sum(x.nbytes for x in arguments.batched.values()) == data.nbytes + data.size


def test_a_selection_of_no_cells_is_empty():
    y = Constant(np.random.default_rng(1).integers(0, 2, SHAPE).astype(float))
    counts = g.take(y, np.arange(SHAPE[1])[::-1])
    for node in (y, counts, g.apply("-", 1, y), g.apply("-", 1, counts)):
        nothing = g.take(node, [])
        assert nothing.size == 0 and g.value_of(nothing).shape == (SHAPE[0], 0)


@pytest.mark.parametrize("last", [1.0, 2.0, -1.0, 0.5, np.nan, np.inf, -np.inf])
def test_one_odd_cell_fails_the_checks_that_it_should(last):
    data = np.random.default_rng(1).integers(0, 2, SHAPE).astype(float)
    data[-1, -1] = last
    tests = [(">=", 0), (">", 0), ("<=", 1), ("<", np.inf), (">", -np.inf), (">=", -np.inf), ("is_whole",)]
    for name, *bound in tests:
        found, expected = (g.value_of(g.apply(name, Constant(x), *bound)) for x in (data, data[-2:]))
        np.testing.assert_array_equal(np.broadcast_to(found, SHAPE)[-2:], expected)
