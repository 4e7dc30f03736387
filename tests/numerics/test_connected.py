"""Components, cycles and paths, against SciPy's."""

import numpy as np
import pytest
import scipy.sparse as sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components

from jaxgibbs.numerics import connected


def graphs():
    rng = np.random.default_rng(1)
    for count, edges in [(0, 0), (1, 1), (5, 0), (40, 15), (40, 200), (3000, 1400), (3000, 2000)]:
        yield count, *rng.integers(max(count, 1), size=(2, edges))
    for path in (np.arange(50_000), rng.permutation(50_000)):
        yield path.size, path[:-1], path[1:]
    yield 50_001, np.full(50_000, 50_000), np.arange(50_000)  # a star about the last vertex


@pytest.mark.parametrize("layout", [sparse.coo_array, sparse.csr_array])
def test_components_are_numbered_as_scipy_does(layout):
    for count, first, second in graphs():
        graph = layout((np.arange(first.size) % 3.0, (first, second)), shape=(count, count))  # with stored zeros
        found, expected = connected.components(graph), connected_components(graph, directed=False)
        assert found[0] == expected[0]
        np.testing.assert_array_equal(found[1], expected[1])


def directed_graphs():
    rng = np.random.default_rng(2)
    for count, first, second in graphs():
        yield count, first, second
        yield count, *np.sort([first, second], axis=0)[:, first != second]  # without cycles
    yield 200_000, *rng.integers(200_000, size=(2, 250_000))
    for length in (1, 2, 40):  # a ring with a tail
        yield 50, np.arange(length + 1), np.r_[1:length, 0, 0]


def test_cycles_and_paths_are_those_that_scipy_finds():
    for count, first, second in directed_graphs():
        graph = sparse.csr_array((np.ones(first.size), (first, second)), shape=(count, count))
        labels = connected_components(graph, connection="strong")[1]
        on_cycle = np.isin(labels, labels[first][labels[first] == labels[second]])
        np.testing.assert_array_equal(connected.on_cycles(graph), np.where(on_cycle, labels, -1))
        for sources in (first[:0], first[:1], first[::400][:5]):
            below = [vertex for k in sources for vertex in breadth_first_order(graph, k, return_predecessors=False)]
            np.testing.assert_array_equal(connected.reachable(graph, sources), np.isin(np.arange(count), below))
