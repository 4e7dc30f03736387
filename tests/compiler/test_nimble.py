"""NIMBLE's dialect, against SciPy and NumPy."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxgibbs as jg
from jaxgibbs.analysis.terms import terms_of
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.predict.constraints import is_constraint
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.points import Points

pytestmark = pytest.mark.filterwarnings("error::jaxgibbs.ModelWarning")

V = np.array([[2.0, 0.5], [0.5, 1.0]])
A = np.array([[2.0, 1.0], [-1.0, 3.0]])
B = np.array([1.0, -2.0])
ARRAYS = {"V": V, "A": A, "b": B}


def model(code, data=None, **options):
    used = {name: x for name, x in ARRAYS.items() if f"{name}[" in code}
    return jg.Model(code, used | (data or {}), dialect="nimble", **options)


def density(built, **values):
    """Computed on the host, as a compilation for each case would be slow."""
    joint = built._compiled.keeping(values)
    state = {latent.leaf: np.ravel(values[latent.name]).astype(float) for latent in joint.latents}
    with np.errstate(all="ignore"):
        return sum(float(Evaluator.on_host(state)(factor.checked).sum()) for factor in joint.factors)


@pytest.mark.parametrize(
    ("call", "law"),
    [
        ("dnorm(1, 4)", stats.norm(1, 0.5)),
        ("dnorm(sd = 4, 1)", stats.norm(1, 4)),
        ("dnorm(var = 4, mean = 1)", stats.norm(1, 2)),
        ("dlnorm(1, sd = 2)", stats.lognorm(2, scale=np.e)),
        ("dlnorm(1, varlog = 4)", stats.lognorm(2, scale=np.e)),
        ("dt(1, sigma = 2, df = 3)", stats.t(3, 1, 2)),
        ("dt(df = 3, 1, sigma2 = 4)", stats.t(3, 1, 2)),
        ("dgamma(2, 4)", stats.gamma(2, scale=0.25)),
        ("dgamma(2, scale = 4)", stats.gamma(2, scale=4)),
        ("dgamma(mean = 8, sd = 4)", stats.gamma(4, scale=2)),
        ("dbeta(mean = 0.4, sd = 0.2)", stats.beta(2, 3)),
        ("dexp(scale = 4)", stats.expon(scale=4)),
        ("ddexp(1, 4)", stats.laplace(1, 0.25)),
        ("dlaplace(1, var = 8)", stats.laplace(1, 2)),
        ("dlogis(1, scale = 2)", stats.logistic(1, 2)),
        ("dunif(mean = 1, sd = 1)", stats.uniform(1 - 3**0.5, 12**0.5)),
        ("dweibull(2, 4)", stats.weibull_min(2, scale=0.5)),
        ("dweib(2, scale = 4)", stats.weibull_min(2, scale=4)),
        ("dweib(2, rate = 4)", stats.weibull_min(2, scale=0.25)),
        ("T(dnorm(0, sd = 2), 0, )", stats.halfnorm(0, 2)),
        ("T(dnorm(0, sd = 2), -Inf, 1L)", stats.truncnorm(-np.inf, 0.5, 0, 2)),
    ],
)
def test_parameters(call, law):
    assert density(model(f"x ~ {call}"), x=0.3) == pytest.approx(law.logpdf(0.3))


@pytest.mark.parametrize(
    ("relation", "x", "law"),
    [
        ("x[1:2] ~ dmnorm(b[1:2], cov = V[1:2, 1:2])", -B, stats.multivariate_normal(B, V)),
        ("x[1:2] ~ dmnorm(b[], cholesky = chol(V[,]), prec_param = 0)", -B, stats.multivariate_normal(B, V)),
        ("x[1:2] ~ dmvt(b[], scale = V[,], df = 3)", -B, stats.multivariate_t(B, V, 3)),
        ("x[1:2, 1:2] ~ dwish(S = V[,], df = 3)", V + 1, stats.wishart(3, V)),
    ],
)
def test_matrix_parameters(relation, x, law):
    assert density(model(relation), x=x) == pytest.approx(law.logpdf(x))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x <- pnorm(1, 0, 2)", stats.norm(0, 2).cdf(1)),
        ("x <- pnorm(50, lower.tail = FALSE, log.p = TRUE)", stats.norm.logsf(50)),
        ("x <- qgamma(0.2, 3, scale = 2, lower.tail = FALSE)", stats.gamma(3, scale=2).isf(0.2)),
        ("x <- dbinom(2, 5, 0.3, log = TRUE)", stats.binom(5, 0.3).logpmf(2)),
        ("x <- dweibull(1, 2, 3)", stats.weibull_min(2, scale=3).pdf(1)),
        ("x <- dt(1, 4)", stats.t(4).pdf(1)),
        ("x[1:2] <- expit(b[1:2]) + pmax(b[1:2], 0) * cube(b[1:2])", special.expit(B) + np.array([1, 0])),
        ("x <- (b[1] > 0 & b[2] > 0) + 2 * (b[1] > 0 | FALSE) + 4 * any(b[] < 0) + 8 * all(b[] < 0)", 6),
        ("x[] <- (A[,] %*% b[])[, 1]", A @ B),
        ("x <- (b[] %*% V[,] %*% b[])[1, 1]", B @ V @ B),
        ("for (i in 1:2) x[i] <- (A[,] %*% b[])[3 - i, 1]", (A @ B)[::-1]),
        ("for (i in 1:2) x[i] <- (i * A[,])[i, 2]", [1, 6]),
        ("x[1:2, 1:2] <- A[, 1] %*% t(b[]) + diag(2) + diag(b[])", np.outer(A[:, 0], B) + np.diag(1 + B)),
        ("x <- sum(b[] %*% (2 * exp(t(A[1, ]))))", 2 * B.sum() * np.exp(A[0]).sum()),
        ("x <- sum(b[] %*% (t(b[]) %*% A[,]))", B.sum() * (B @ A).sum()),
        ("x <- sum(A[1:2, 1:1] %*% V[1:1, ])", A[:, 0].sum() * V[0].sum()),
        ("x <- sum(asCol(b[]) %*% A[1, ])", B.sum() * A[0].sum()),
        ("x <- sum(b[] %*% t(V[1:1, 1:2]))", B @ V[0]),
        ("x <- sum(asRow(b[]) %*% t(t(nimC(3, 1))))", 1),
        ("x[1:2] <- solve(A[,], b[]) + diag(A[,])", np.linalg.solve(A, B) + np.diag(A)),
        ("x[1:2] <- forwardsolve(A[,], b[])", np.linalg.solve(np.tril(A), B)),
        ("x[1:2] <- backsolve(A[,], b[])", np.linalg.solve(np.triu(A), B)),
        ("x[1:2, 1:2] <- matrix(rep(b[], each = 2), ncol = 2, nrow = 2)", [B, B]),
        ("x[1:3] <- seq(0, 1, length.out = 3) + seq(1, 5, by = 2)", [1, 3.5, 6]),
        ("x[1:3] <- stick_breaking(c(0.2, 0.25))", [0.2, 0.2, 0.6]),
        ("if (b[1] < 0) x <- 1 else if (b[2] < 0) { x <- 2 } else x <- unread", 2),
    ],
)
def test_values(code, expected):
    joint = model(f"{code}\n u ~ dnorm(0, 1)")._compiled.joint
    np.testing.assert_allclose(g.value_of(joint.value(joint.arrays["x"])), np.ravel(expected))


def test_a_negative_standard_deviation_is_impossible():
    built = model("s ~ dnorm(0, 1); y ~ dnorm(0, sd = s)", {"y": 1})
    assert density(built, s=2) == pytest.approx(stats.norm(0, [1, 2]).logpdf([2, 1]).sum())
    assert not density(built, s=-2) > -np.inf


@pytest.mark.parametrize("prior", ["dunif(0, 10)", "dhalfflat()", "T(dt(0, 1, 1), 0, )"])
def test_a_standard_deviation_gives_the_graph_of_its_precision(prior):
    code = "s ~ {}\n for (i in 1:2) {{ u[i] ~ dnorm(0, {})\n b[i] ~ dnorm(u[i], 1) }}"
    assert str(model(code.format(prior, "sd = s")).plan()) == str(model(code.format(prior, "1 / s^2")).plan())


def test_links_constraints_and_flat_priors():
    code = "log(s) ~ dnorm(0, 1); m ~ dhalfflat(); on ~ dconstraint(m < s & m < 9); off ~ dconstraint(m > 9)"
    built = model(code, {"on": 1, "off": 0})
    assert density(built, log_s=1, m=2) == pytest.approx(stats.norm.logpdf(1))
    assert density(built, log_s=1, m=3) == -np.inf
    assert float(built.log_density({"log_s": 1.0, "m": -1.0})) == -np.inf


def test_a_constraint_is_part_of_the_prior_and_no_point_of_the_likelihood():
    compiled = model("a ~ dnorm(0, 1); y ~ dnorm(a, 1); on ~ dconstraint(a > 0)", {"y": 1, "on": 1})._compiled
    joint = compiled.joint
    assert FittedModel(compiled).responses == ["y"]
    assert Points(joint).labels == ["y"]
    assert [term.name for term in terms_of(joint) if is_constraint(term, joint.latents)] == ["on"]


def test_a_script_is_recognised_and_only_its_model_is_read():
    script = '# nimbleCode({})\nlibrary("nimble")\ncode <- nimble::nimbleCode({\n x ~ dexp(scale = 2)\n})\nfit$x'
    built = pickle.loads(pickle.dumps(jg.Model(script)))
    assert density(built, x=1) == pytest.approx(stats.expon(scale=2).logpdf(1))


def test_a_users_distribution_takes_named_arguments():
    own = {"dline": lambda x, slope, level: level - slope * jnp.abs(x)}
    built = model("y ~ dline(level = 1, slope = a); a ~ dflat()", {"y": 2}, distributions=own)
    assert float(built.log_density({"a": 3.0})) == pytest.approx(-5)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x ~ dnorm(0, sd = 1, var = 1)", r"\(mean, tau\) or \(mean, sd\)"),
        ("x ~ dgamma(1, s = 1)", "cannot take the argument s"),
        ("x ~ dZIP(1, zeroProb = 0.5)", "nimbleFunction(?s:.*)distributions="),
        ("x <- expcov(1, rho = 2)", "nimbleFunction(?s:.*)functions="),
        ("x <- t(b[]) %*% t(b[]); u ~ dnorm(0, 1)", "both are rows"),
        ("x <- exp(y = 2)", "no names"),
        ("x <- (A[,] %*% b[])[2, 2]", "do not fit"),
        ("x ~ dconstraint(a > 0); a ~ dnorm(0, 1)", "not observed"),
        ("a ~ dbern(0.5); if (a) x <- 1", "must be data"),
        ("nimbleCode({ x <- 1 }); nimbleCode({ x <- 2 })", "second nimbleCode"),
        ("{" * 500, "nested beyond"),
    ],
)
def test_what_is_refused(code, words):
    with pytest.raises(jg.ModelError, match=words):
        model(code)
