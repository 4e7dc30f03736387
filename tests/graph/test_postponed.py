"""Sums of a large batch's data take no memory until they are read, and are then what NumPy gives."""

import tracemalloc

import numpy as np
import pytest

from jaxgibbs.graph import algebra as g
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
