"""A user's function or distribution that has the name of a built-in."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxgibbs as jg
from jaxgibbs.compiler.arrays import ARRAY_FUNCTIONS
from jaxgibbs.compiler.extensions import make_library
from jaxgibbs.compiler.replacing import user_names
from jaxgibbs.graph import algebra as g
from jaxgibbs.language import walk
from jaxgibbs.language.parser import parse
from jaxgibbs.library.records import Function
from jaxgibbs.library.registry import DISTRIBUTIONS, FUNCTIONS

# Records that run under NumPy compile nothing.
CUBE = Function("cube", lambda xp, x: x**3, (0,))
FIRST = Function("first", lambda xp, v: v[..., 0], (1,), lambda v: ())
LOGISTIC = DISTRIBUTIONS["dlogis"]


def laplace(x, location, scale):
    return -jnp.abs(x - location) / scale - jnp.log(2 * scale)


def density(model, **values):
    with jax.enable_x64(True):
        return float(jax.jit(model.log_density)(values))


def test_rewrites_links_operators_and_densities_keep_the_built_in():
    code = """model {
      a ~ dgamma(2, 3)
      log(m) <- -a
      y[1] ~ dpois(m)
      y[2] ~ dpois(exp(a))
      y[3] ~ dnorm(sqrt(a^2) + neg(a) + sum(v[]) + length(v[]), 1)
      logit(p) <- a
      y[4] ~ dbern(p * ilogit(a))
    }"""
    functions = dict.fromkeys(("exp", "sqrt", "neg", "ilogit"), CUBE) | dict.fromkeys(("sum", "length"), FIRST)
    model, a = jg.Model(code, {"y": [1, 2, 9, 1], "v": [5, 7]}, functions=functions), 0.8
    expected = stats.gamma.logpdf(a, 2, scale=1 / 3) + stats.poisson.logpmf([1, 2], [np.exp(-a), a**3]).sum()
    expected += stats.norm.logpdf(9, a**6 + a**3 + 10) + np.log(special.expit(a) * a**3)
    assert density(model, a=a) == pytest.approx(expected)


def test_a_replaced_distribution_is_not_conjugate_and_takes_its_functions_along():
    code = """model {
      for (i in 1:2) { y[i] ~ dnorm(m, 2) }
      m ~ dnorm(logdensity.norm(1, 0, 1), 3)
      z ~ dlnorm(m, 4)
    }"""
    data = {"y": [1, 4], "z": 2}
    assert "one normal draw" in str(jg.Model(code, data).plan())
    model = jg.Model(code, data, distributions={"dnorm": laplace})
    model = pickle.loads(pickle.dumps(model)).with_data({"y": [1, 5]})
    assert "normal draw" not in str(model.plan()) and "your dnorm" in str(model.plan())
    expected = stats.laplace.logpdf([1, 5, 0.5], [0.5, 0.5, stats.laplace.logpdf(1)], [2, 2, 3]).sum()
    assert density(model, m=0.5) == pytest.approx(expected + stats.lognorm.logpdf(2, 0.5, scale=np.exp(0.5)))


def test_no_call_or_record_of_the_users_keeps_a_built_in_name():
    names = [name for name in (*FUNCTIONS, *ARRAY_FUNCTIONS, "length", "dim") if name.isidentifier()]
    laws = [name for name in (*DISTRIBUTIONS, "dsum") if name.isidentifier() and name.startswith("d")]
    library = make_library(dict.fromkeys(names, CUBE), dict.fromkeys(laws, LOGISTIC))
    lines = [f"x <- ({name}(1))" for name in names] + [f"x ~ {name}(1, 1)" for name in laws]
    program = parse("model { for (i in 1:2) { " + "\n".join(lines) + " } }", user=user_names(library))
    relations = [relation for relation, _ in walk.relations(program.model)]
    for relation in relations[: len(names)]:
        assert library.functions[relation.value.name].compute is CUBE.compute
        assert {relation.value.name, library.functions[relation.value.name].name}.isdisjoint(FUNCTIONS)
    for relation in relations[len(names) :]:
        record = library.distributions[relation.distribution.name]
        assert record.log_density is LOGISTIC.log_density and record.name not in DISTRIBUTIONS
    assert library.distributions["dnorm"] is DISTRIBUTIONS["dnorm"] and library.functions["exp"] is FUNCTIONS["exp"]


def observed(code, dialect, **options):
    """The log density of a model that has no unknown."""
    factors = jg.Model(f"model {{ {code} }}", {"y": 1}, dialect=dialect, **options)._compiled.keeping({}).factors
    return sum(float(g.value_of(factor.checked).sum()) for factor in factors)


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("rank", None),
        *((name, "winbugs") for name in ("rank", "density", "cumulative", "deviance", "gammap")),
        *((name, "nimble") for name in ("pmin", "pt", "log", "solve")),
    ],
)
def test_no_dialect_restates_a_function_of_the_users(name, dialect):
    own = {name: Function(name, lambda xp, a, b: a - b, (0, 0))}
    assert observed(f"y ~ dloglik({name}(7, 2))", dialect, functions=own) == 5


@pytest.mark.parametrize("name", ["dlaplace", "dmvt", "dhalfflat"])
def test_no_dialect_restates_a_distribution_of_the_users(name):
    value = observed(f"y ~ {name}(0, 2)", "nimble", distributions={name: LOGISTIC})
    assert value == pytest.approx(stats.logistic(0, 0.5).logpdf(1))


def test_what_a_dialect_restates_keeps_the_built_ins_and_the_users_arguments():
    value = observed("y ~ dnorm(0, sd = ifelse(2))", "nimble", functions={"ifelse": CUBE})
    assert value == pytest.approx(stats.norm(0, 8).logpdf(1))


def test_the_density_of_a_node_is_that_of_its_replaced_distribution():
    code = "z ~ dnorm(0, 2)  y ~ dloglik(density(z, 1) + cdf.norm(1, 0, 2))"
    law = stats.logistic(0, 0.5)
    assert observed(code, "winbugs", distributions={"dnorm": LOGISTIC}) == pytest.approx(law.pdf(1) + law.cdf(1))


def test_a_new_distribution_leaves_unrelated_functions_alone():
    library = make_library(None, {"drobit": LOGISTIC})
    assert "qrobit" in library.functions and not any("probit" in name for name in library.functions.keys() - FUNCTIONS)


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("logit(p) <- 1", {"functions": {"logit": CUBE}}, "your logit cannot be a link"),
        ("p <- pow(1, 2)", {"functions": {"pow": CUBE}}, "your pow takes 1 argument"),
        ("p <- pnorm(1, 0, 1)", {"distributions": {"dnorm": laplace}}, "pnorm belongs to the built-in dnorm"),
    ],
)
def test_a_use_that_would_mix_the_two_is_refused(line, options, message):
    with pytest.raises(jg.ModelError, match=message):
        jg.Model(f"model {{ {line} }}", **options)
