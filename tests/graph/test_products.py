"""Predictors over a table become matrix products, with the same values and slopes."""

import jax
import numpy as np
import pytest

from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.fusion import fuse_predictors
from jaxgibbs.graph.nodes import Constant, Leaf, Segment, Take, ordered
from jaxgibbs.graph.products import MatrixProducts

SPECIES, SITES = 30, 70
RNG = np.random.default_rng(0)
LEVEL, SLOPE, LOADING = Leaf("level", SPECIES), Leaf("slope", SPECIES), Leaf("loading", 2 * SPECIES)
SCORE, COMMON = Leaf("score", 2 * SITES), Leaf("common", 1)
VALUES = {leaf: RNG.normal(size=leaf.size) for leaf in (LEVEL, SLOPE, LOADING, SCORE, COMMON)}


def site_totals(species_first, covariate):
    """A predictor for each of one to three visits, summed for each species and site, and then for each line."""
    site_of_visit = np.repeat(np.arange(SITES), np.resize([3, 3, 2, 3, 1], SITES))
    species, visit = np.indices((SPECIES, site_of_visit.size)).reshape(2, -1)
    site = site_of_visit[visit]
    cell = species * SITES + site if species_first else site * SPECIES + species
    x = g.take(Constant(covariate[..., : site_of_visit.size]), visit)
    pairs = g.take(LOADING, np.r_[2 * species, 2 * species + 1]), g.take(SCORE, np.r_[2 * site, 2 * site + 1])
    terms = [g.take(LEVEL, species), g.apply("*", g.take(SLOPE, species), x), g.reduce("sum", g.apply("*", *pairs), 2)]
    own = g.apply("*", COMMON, Constant(RNG.normal(size=cell.size)))  # differs in every row, so it stays outside
    cells = g.segment(g.apply("softplus", g.apply("-", g.add_all([*terms, COMMON]), own)), cell, SPECIES * SITES)
    lines = SPECIES if species_first else SITES
    return g.segment(g.apply("sqrt", cells), np.arange(cells.size) // (cells.size // lines), lines)


@pytest.mark.parametrize("species_first", [True, False])
def test_ragged_visits_need_no_lookup_for_each_row(species_first):
    plain = site_totals(species_first, RNG.normal(size=3 * SITES))
    (fused,) = fuse_predictors([plain])
    nodes = ordered([fused], lambda node: node.inputs)
    assert [node.terms for node in nodes if isinstance(node, MatrixProducts)] == [5]
    assert not any(isinstance(node, Take | Segment) and node.tables[0].size >= SPECIES * SITES for node in nodes)

    def with_slopes(node):
        def value(x):
            return jax.numpy.log(Evaluator.traced(dict(zip(VALUES, x, strict=True)))(node)).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(value))(list(VALUES.values())))

    with precision_scope("float64"):
        for got, expected in zip(with_slopes(fused), with_slopes(plain), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("kind", ["batch", "infinite"])
def test_unusual_covariates_keep_their_meaning(kind):
    covariate = RNG.normal(size=(2, 3 * SITES))
    if kind == "infinite":
        covariate = np.r_[np.inf, covariate[0]]
    plain, ev = site_totals(True, covariate), Evaluator.on_host(VALUES | {SLOPE: np.minimum(VALUES[SLOPE], 0)})
    np.testing.assert_allclose(ev(fuse_predictors([plain])[0]), ev(plain), equal_nan=False)
