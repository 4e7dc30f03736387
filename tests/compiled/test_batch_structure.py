"""Each data set of a batch gets what its own fit would give, however the data sets differ."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from model_generator import RESPONSES

import jaxgibbs as jg
from jaxgibbs.compiled import batch as batching
from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler import masking
from jaxgibbs.graph.evaluate import Evaluator

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "random_batches.py"))
NA, INF = np.nan, np.inf
RUN = {"draws": 1000, "warmup": 300, "chains": 2, "seed": 1, "progress": False, "check_convergence": False}

pytestmark = pytest.mark.filterwarnings("ignore:.*probability 0:jaxgibbs.ModelWarning")


def split(code, shared, batch, **options):
    """The model is built on the first data set."""
    model = jg.Model(f"model {{ {code} }}", shared | {name: np.asarray(x)[0] for name, x in batch.items()})
    return split_batch(model._compiled, batch, **options)


def members(batch):
    return [group.numbers.tolist() for group in batch.groups]


def densities(batch, **state):
    found = np.full(batch.size, NA)
    for group in batch.groups:
        leaves = {latent.leaf: np.full(latent.leaf.size, state[latent.name]) for latent in group.joint.latents}
        ev = Evaluator.on_host(leaves)
        found[group.numbers] = sum(ev((f.unfilled or f).checked).sum(axis=-1) for f in group.joint.factors)
    return found


@pytest.mark.parametrize("seed", [*range(len(RESPONSES)), 159])
def test_random_batches_have_the_unknowns_and_densities_of_single_fits(seed):
    assert list(SCRIPT["faults"](seed)) == []


@pytest.mark.parametrize(("seed", "check"), [(10, "gradient"), (15, "gradient"), (3, "optimum"), (5, "posterior")])
def test_random_batches_have_the_gradients_optima_and_posteriors_of_single_fits(seed, check):
    assert list(SCRIPT["faults"](seed, [check])) == []


def test_the_comparison_sees_a_row_that_is_masked_wrongly(monkeypatch):
    as_node = masking.as_node
    monkeypatch.setattr(masking, "as_node", lambda mask: as_node(mask & mask[0]))
    assert any("log density" in fault for fault in SCRIPT["faults"](0))


def many_patterns():
    rng = np.random.default_rng(0)
    size, gone = (2000, 16), rng.random((2000, 16)) < 0.3
    gone[0] = False
    y, x, late = rng.exponential(size=size), rng.uniform(1, 2, size), rng.random(size) < 0.3

    def padded(values, fill=NA):
        return np.where(gone, fill, values)

    vectors = np.where(rng.random((*size, 2)) < 0.3, NA, 1.0)
    survival = {"t": padded(np.where(late, NA, y)), "late": padded(late), "x": padded(y + 0.5)}
    return {
        "y[i] ~ dgamma(2, 1 / x[i] / s)": {"y": padded(y), "x": padded(x, 0)},
        "y[i] ~ dnorm(s * step(x[i] - 1.5), 1)": {"y": padded(y), "x": padded(x)},
        "y[i] ~ dpois(u[i])  u[i] ~ dgamma(s, 1)": {"y": padded(late)},
        "y[i] ~ dnorm(u[g[i]], 1)  u[i] ~ dnorm(0, s)": {"y": padded(y), "g": padded(rng.integers(1, 17, size), 0)},
        "y[i] ~ dnorm(s * x[i], 1)  x[i] ~ dnorm(0, 1)": {"y": padded(y), "x": np.where(late, NA, x)},
        "late[i] ~ dinterval(t[i], x[i])  t[i] ~ dexp(s)": survival,
        "t[i] ~ dexp(s) I(x[i], )": {"t": np.where(late | gone, NA, y), "x": padded(late * y, 0)},
        "y[i, 1:2] ~ dmnorm(zero, s * P)": {"y": vectors},
    }


@pytest.mark.parametrize(("relations", "batch"), many_patterns().items())
def test_thousands_of_patterns_share_one_graph(relations, batch, monkeypatch):
    built = []
    monkeypatch.setattr(batching, "Compiled", lambda *arguments: built.append(1) or Compiled(*arguments))
    shared = {"zero": [0, 0], "P": np.eye(2)} if "dmnorm" in relations else {}
    found = split(f"s ~ dexp(1)  for (i in 1:16) {{ {relations} }}", shared, batch)
    assert (len(found.groups), len(built), found.rejected) == (1, 1, {})
    assert np.isfinite(densities(found, s=1.0, u=1.0, x=1.0, y=1.0)).all()


@pytest.mark.parametrize(
    ("code", "batch", "groups"),
    [
        ("for (i in 1:n) { y[i] ~ dnorm(0, 1) }", {"n": [3, 2, 3]}, [[0, 2], [1]]),
        ("y[1] ~ dnorm(sum(u[1:n]), 1)  for (i in 1:3) { u[i] ~ dnorm(0, 1) }", {"n": [1, 2, 1]}, [[0, 2], [1]]),
        ("y[1] ~ dnorm(p[1], 1)  p ~ ddirch(a)", {"a": [[1, 1, 1], [1, 0, 1], [2, 1, 1]]}, [[0, 2], [1]]),
        ("for (i in 1:2) { z[i] ~ dnorm(u[i], 1)  u[i] ~ dflat() }", {"z": [[1, 1], [1, NA], [2, 2]]}, [[0, 2], [1]]),
        ("z ~ dnorm(u, 1)  u ~ dunif(0, top)  top ~ dexp(1)  y[1] ~ dexp(top)", {"z": [1, NA, 2]}, [[0, 2], [1]]),
        ("z ~ dsum(a, b)  a ~ dpois(1)  b ~ dpois(2)", {"z": [1, NA, 2]}, [[0, 2], [1]]),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxgibbs.ModelWarning")
def test_what_cannot_be_masked_is_grouped(code, batch, groups):
    found = split(code, {"y": [1, 2, 3]}, batch)
    assert (members(found), found.rejected) == (groups, {})


ROWS = "b ~ dnorm(0, 1)  for (i in 1:3) {"


@pytest.mark.parametrize(
    ("code", "good", "bad", "words"),
    [
        (f"{ROWS} y[i] ~ dnorm(b * (x[i] > 0), 1) }}", {"x": [1, 2, NA]}, {"x": [1, NA, NA]}, "x[2] is NA"),
        (f"{ROWS} y[i] ~ dnorm(b * (x[i] - mean(x)), 1) }}", {"x": [1, 2, 0]}, {"x": [1, 2, NA]}, "x[3] is NA"),
        (f"{ROWS} y[i] ~ dnorm(b / x[i], 1) }}", {"x": [1, 2, 0]}, {"x": [1, 0, 0]}, "is 0 when i = 2"),
        (f"{ROWS} y[i] ~ dnorm(b * w[g[i]], 1) }}", {"g": [1, 1, 1], "w": [1, NA]}, {"g": [1, 2, 1]}, "w[2]"),
        (f"{ROWS} y[i] ~ dnorm(m[g[i], z], 1) }}  z ~ dcat(c(1, 1))", {"g": [1, 2, 0]}, {"g": [0, 1, 1]}, "0"),
        (f"{ROWS} y[i] ~ dnorm(m[1, z], 1) }}  z ~ dcat(w)", {"w": [1, 1, 0]}, {"w": [1, 1, 1]}, "can be 3"),
        (f"{ROWS} y[i] ~ dinterval(t[i], 2)  t[i] ~ dexp(1) }}", {"t": [3, NA, 1]}, {"t": [1, NA, 1]}, "t[1] is 1"),
        ("for (i in 1:n) { y[i] ~ dnorm(0, 1) }", {"n": 3}, {"n": 4}, "has only 3"),
        ("for (i in 1:n) { y[i] ~ dnorm(0, 1) }", {"n": 3}, {"n": NA}, "loop bound"),
        ("c ~ dmulti(p, 3)  p ~ ddirch(m[1,])  y[1] ~ dexp(1)", {"c": [1, 2]}, {"c": [1, NA]}, "partly observed"),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxgibbs.ModelWarning")
def test_a_faulty_data_set_fails_alone(code, good, bad, words):
    whole = {name: np.nan_to_num(x, nan=1) + (np.array(x) == 0) * (name != "w") for name, x in good.items()}
    datasets = [whole | {"y": [1, 1, 1]}, *(good | own | {"y": [1, 1, NA]} for own in ({}, bad, {}, {}))]
    datasets[0] |= {"t": [NA, 3, 3]} if "t" in good else {}
    found = split(code, {"m": np.ones((2, 2))}, {name: [own[name] for own in datasets] for name in datasets[0]})
    assert list(found.rejected) == [2]
    assert words in found.rejected[2].problem
    assert members(found) == [[0, 1, 3, 4]]


def test_an_error_that_names_no_data_set_is_traced_to_its_cause():
    def prepare(group):
        if 7 in group.data.values["y"]:
            raise jg.ModelError("unlucky", group.program.model[0].span)

    found = split("y ~ dnorm(0, 1)", {}, {"y": np.arange(20) % 10}, prepare=prepare)
    assert (list(found.rejected), [group.datasets for group in found.groups]) == ([7, 17], [18])


def test_padding_may_lack_covariates_and_what_follows_from_them_is_nan():
    code = """model { a ~ dnorm(0, 0.01)  b ~ dnorm(0, 0.01)
      for (i in 1:4) { m[i] <- a + b * log(x[i])  y[i] ~ dnorm(m[i], 1)  again[i] ~ dnorm(m[i], 1) } }"""
    x = np.exp([[0, 1, 2, 3], [0, 1, NA, NA], [0, 1, -INF, -INF], [0, 1, 2, 3]])
    y = np.array([[1, 2, 3, 4], [1, 2, NA, NA], [1, 2, NA, NA], [1, 2, NA, NA]])
    model = jg.Model(code, {"x": x[0]})
    draws = model.sample_batch({"x": x[:3], "y": y[:3]}, monitor=["b", "y", "m"], **RUN)["posterior"]
    covariance = np.linalg.inv([[2.01, 1], [1, 1.01]])
    mean, sd = (covariance @ [3, 2])[1], covariance[1, 1] ** 0.5
    np.testing.assert_allclose(draws["b"].values[..., 1:].mean(axis=(0, 1)), mean, atol=5 * sd / np.sqrt(2000))
    assert np.isnan(draws["m"].values[:, :, 1]).all(axis=(0, 1)).tolist() == [False, False, True, True]
    fit = model.sample_batch({"x": x[[0, 1, 3]], "y": y[[0, 1, 3]]}, monitor=["again", "y"], **RUN)
    assert jg.failures(fit) == {}
    for name in ("again", "y"):  # a patient who drops out keeps the covariates, and is predicted from them
        assert np.isnan(fit["posterior"][name].values).any(axis=(0, 1)).sum(axis=1).tolist() == [0, 2, 0]


def test_an_idle_unknown_with_a_vague_prior_is_drawn_from_it_and_disturbs_nothing():
    code = """model { m ~ dnorm(0, 1)
      for (j in 1:2) { u[j] ~ dnorm(m, 1.0E-8)  for (k in 1:3) { y[j, k] ~ dpois(exp(u[j])) } } }"""
    y = np.array([[[9, 11, 10], [4, 5, 6]], [[9, 11, 10], [NA] * 3]])
    u = jg.Model(code).sample_batch({"y": y}, monitor="u", **RUN)["posterior"]["u"].values[:, :, 1]
    assert abs(np.exp(u[..., 0]).mean() - 10) < 5 * np.sqrt(30 / 9 / 400)  # gamma(30, 3), at an ESS of 400 or more
    assert abs(u[..., 1].std() / 1e4 - 1) < 5 / np.sqrt(2 * 2000)


@pytest.mark.parametrize(
    ("relations", "batch"),
    [
        ("y[i] ~ dnorm(u[g[i]], 4)", {"g": [[1, 2, 3, 4], [1, 1, 2, 2]]}),
        ("y[i] ~ dnorm(on * u[i] + u[1], 4)", {"on": [1, 0]}),
        ("y[i] ~ dnorm(ifelse(on[i], u[i], u[1]), 4)", {"on": [[1, 1, 1, 1], [0, 1, 0, 0]]}),
    ],
)
def test_effects_that_a_data_set_never_reads_are_not_in_its_density(relations, batch):
    code = f"model {{ t ~ dgamma(3, 3)  for (i in 1:4) {{ u[i] ~ dnorm(0, t)  {relations} }} }}"
    datasets = [{"y": np.arange(4.0)} | {name: x[k] for name, x in batch.items()} for k in range(2)]
    state = {"t": np.array(0.7), "u": np.arange(4.0)}
    assert list(SCRIPT["compare"](code, [(data, state) for data in datasets])) == []


@pytest.mark.parametrize("kind", ["map", "mle"])
def test_partly_missing_vectors_and_an_arm_that_dropped_out_have_their_own_optimum(kind):
    code = """model { a ~ dnorm(0, 1)  b ~ dnorm(0, 1)
      for (i in 1:4) { for (k in 1:2) { m[i, k] <- a + b * x[i] }  y[i, 1:2] ~ dmnorm(m[i,], P) } }"""
    ys = np.array([[[1, NA], [2, 1], [3, 4], [NA, 5]], [[1, 2], [NA, 1], [NA, NA], [NA, NA]]])
    model = jg.Model(code, {"x": [0, 0, 1, 1], "P": [[2, 1], [1, 2]]})
    many, own = model.optimize_batch({"y": ys}, kind), model.with_data({"y": ys[1]}).optimize(kind)
    assert list(many.status) == ["converged"] * 2
    np.testing.assert_allclose([many.values["a"][1], many.log_density[1]], [own.values["a"], own.log_density], 1e-5)


def test_groups_and_a_data_set_that_cannot_be_simulated_are_fitted_and_extended():
    code = "model { for (j in 1:n) { y[j] ~ dnorm(u[j], 1)  u[j] ~ dflat() } }"
    batch = {"n": [2, 2, 1], "y": [[1, 2], [1, NA], [3, NA]]}
    model = jg.Model(code, {"n": 2, "y": [1, 2]})
    with pytest.warns(jg.ModelWarning, match="1 of 3"):
        fit = model.extend(model.sample_batch(batch, **RUN), 10, progress=False, check_convergence=False)
    assert "improper" in jg.failures(fit)[2]
    means = fit["posterior"]["u"].values.mean(axis=(0, 1))
    np.testing.assert_allclose(means, [[1, 2], [NA, NA], [3, NA]], atol=5 / np.sqrt(2000))


def test_the_data_block_draws_by_seed_and_by_data_set_whatever_the_group():
    code = """data { for (i in 1:3) { y[i] ~ dnorm(a, 1) }  n ~ dcat(c(1, 1)) }
      model { for (i in 1:(n + 1)) { y[i] ~ dnorm(m, 1) }  m ~ dnorm(0, 1) }"""
    own = jg.Model(code, {"a": 0})._compiled

    def noise(a, seed=None):
        batch = split_batch(Compiled(own.program, own.data, own.library, seed=seed), {"a": a})
        assert len(batch.groups) == 2
        rows = {
            k: y for group in batch.groups for k, y in zip(group.numbers, group.joint.arrays["y"].data, strict=True)
        }
        return np.array([rows.get(k, np.full(3, NA)) for k in range(len(a))]) - np.c_[a]

    first = noise(np.zeros(12))
    assert np.unique(first).size == first.size
    np.testing.assert_allclose(noise(np.r_[NA, 1:10])[1:], first[1:10])
    assert not np.isin(noise(np.zeros(12), seed=1), first).any()
    single = [Compiled(own.program, own.data, own.library, seed=seed).joint.arrays["y"].data[0] for seed in (1, 1, 2)]
    assert single[0] == single[1] != single[2] != own.joint.arrays["y"].data[0]
