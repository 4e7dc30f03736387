"""A plain BUGS interpreter with one object per node and SciPy's densities. It shares only the parser with jaxgibbs."""

import itertools
import operator
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from jaxgibbs.language.parser import parse
from jaxgibbs.language.syntax import Chain, Loop, Number, Stochastic, Variable


def _flat(*values):
    return np.concatenate([np.ravel(value, order="F") for value in values])


FUNCTIONS = {
    "+": np.add,
    "-": np.subtract,
    "*": lambda a, b: np.where((a == 0) | (b == 0), 0.0, a * b),
    "/": np.divide,
    "^": np.power,
    "pow": np.power,
    "neg": np.negative,
    "%*%": np.dot,
    ":": lambda a, b: np.arange(a, b + 1),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": np.logical_and,
    "||": np.logical_or,
    "equals": operator.eq,
    "step": lambda x: x >= 0,
    "ifelse": np.where,
    "round": lambda x: np.floor(x + 0.5),
    "ilogit": special.expit,
    "logit": special.logit,
    "phi": special.ndtr,
    "icloglog": lambda x: -np.expm1(-np.exp(x)),
    "loggam": special.gammaln,
    "c": _flat,
    "sum": lambda *v: _flat(*v).sum(),
    "prod": lambda *v: _flat(*v).prod(),
    "min": lambda *v: _flat(*v).min(),
    "max": lambda *v: _flat(*v).max(),
    "sd": lambda v: np.std(v, ddof=1),
    "inprod": lambda a, b: _flat(a) @ _flat(b),
    "rep": lambda v, n: np.repeat(v, n.astype(int)) if n.ndim else np.tile(v, int(n)),
    "rank": lambda v: stats.rankdata(v, "ordinal"),
    "length": np.size,
    "t": np.transpose,
    "inverse": np.linalg.inv,
    "logdet": lambda m: np.linalg.slogdet(m)[1],
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "sin", "tanh", "trunc", "mean", "sort")},
}
LINKS = {None: lambda x: x, "log": np.exp, "logit": special.expit, "probit": special.ndtr}
LINKS["cloglog"] = FUNCTIONS["icloglog"]


class DistributionCall:
    """A SciPy distribution with its arguments. Freezing one costs more than using it."""

    def __init__(self, family, *arguments, **named):
        self.family, self.arguments, self.named = family, arguments, named
        self.discrete = hasattr(family, "logpmf")

    def __call__(self, method, *x, **more):
        return getattr(self.family, method)(*x, *self.arguments, **self.named, **more)

    def log_density(self, x):
        return self("logpmf" if self.discrete else "logpdf", x)

    def draw(self, rng):
        return self("rvs", random_state=rng)

    def ends(self, lower, upper):
        return self("cdf", np.ceil(lower) - 1 if self.discrete else lower), self("cdf", upper)


class Truncated:
    def __init__(self, law, lower, upper):
        self.law, self.lower, self.upper, self.ends = law, lower, upper, law.ends(lower, upper)

    def log_density(self, x):
        low, high = self.ends
        below = np.ceil(self.lower) - 1 if self.law.discrete else self.lower
        mass = high - low if low < 0.5 else self.law("sf", below) - self.law("sf", self.upper)
        return self.law.log_density(x) - np.log(mass) if self.lower <= x <= self.upper else -np.inf

    def draw(self, rng):
        return np.clip(self.law("ppf", rng.uniform(*self.ends)), self.lower, self.upper)


class Categorical:
    def __init__(self, weights):
        self.p = np.atleast_1d(weights / weights.sum())

    def log_density(self, x):
        return np.log(self.p[int(x) - 1])

    def draw(self, rng):
        return 1 + rng.choice(self.p.size, p=self.p)


class Implied:
    def __init__(self, value):
        self.value = value

    def log_density(self, x):
        return 0.0 if np.allclose(x, self.value, rtol=0, atol=1e-9) else -np.inf

    def draw(self, rng):
        return self.value


DISTRIBUTIONS = {
    "dnorm": lambda m, t: DistributionCall(stats.norm, m, t**-0.5),
    "dlnorm": lambda m, t: DistributionCall(stats.lognorm, t**-0.5, scale=np.exp(m)),
    "dt": lambda m, t, k: DistributionCall(stats.t, k, m, t**-0.5),
    "ddexp": lambda m, r: DistributionCall(stats.laplace, m, 1 / r),
    "dlogis": lambda m, r: DistributionCall(stats.logistic, m, 1 / r),
    "dunif": lambda a, b: DistributionCall(stats.uniform, a, b - a),
    "dbeta": lambda a, b: DistributionCall(stats.beta, a, b),
    "dexp": lambda r: DistributionCall(stats.expon, scale=1 / r),
    "dgamma": lambda a, r: DistributionCall(stats.gamma, a, scale=1 / r),
    "dweib": lambda v, r: DistributionCall(stats.weibull_min, v, scale=r ** (-1 / v)),
    "dpar": lambda a, c: DistributionCall(stats.pareto, a, scale=c),
    "dbern": lambda p: DistributionCall(stats.bernoulli, p),
    "dbin": lambda p, n: DistributionCall(stats.binom, int(n), p),
    "dpois": lambda m: DistributionCall(stats.poisson, m),
    "dnegbin": lambda p, r: DistributionCall(stats.nbinom, r, p),
    "dcat": Categorical,
    "dmulti": lambda w, n: DistributionCall(stats.multinomial, int(n), w / w.sum()),
    "ddirch": lambda a: DistributionCall(stats.dirichlet, a),
    "dmnorm": lambda m, p: DistributionCall(stats.multivariate_normal, m, np.linalg.inv(p)),
    "dmnorm.vcov": lambda m, v: DistributionCall(stats.multivariate_normal, m, v),
    "dmt": lambda m, p, k: DistributionCall(stats.multivariate_t, m, np.linalg.inv(p), float(k)),
    "dwish": lambda r, k: DistributionCall(stats.wishart, float(k), np.linalg.inv(r)),
    "dinterval": lambda x, cuts: Implied(np.sum(cuts < x)),
    "dround": lambda x, digits: Implied(np.round(x, int(digits))),
    "dsum": lambda *terms: Implied(sum(terms)),
}


@dataclass(eq=False)
class Node:
    relation: object
    counters: dict
    index: list

    @property
    def name(self):
        return self.relation.target.name


class Interpreter:
    """One state of a model. A cell that `given` lacks is computed, or drawn with `rng`, when it is first read.

    Every subscript on the left must be written out.
    """

    def __init__(self, code, given, rng=None):
        self.arrays = {name: np.array(value, float, ndmin=1) for name, value in given.items()}
        self.rng, self.owners = rng, {}
        self.nodes = list(self._unroll(parse(code).model, {}))
        for name in {node.name for node in self.nodes} - set(given):
            ends = [[axis.max() + 1 for axis in node.index] for node in self.nodes if node.name == name]
            self.arrays[name] = np.full(np.max(ends, axis=0), np.nan)
        self.owners = {(node.name, cell): node for node in self.nodes for cell in itertools.product(*node.index)}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                self._read(node.name, node.index)

    @property
    def stochastic(self):
        return [node for node in self.nodes if isinstance(node.relation, Stochastic)]

    def log_density(self):
        with np.errstate(all="ignore"):
            total = sum(float(self._law(n).log_density(self._read(n.name, n.index))) for n in self.stochastic)
        return -np.inf if np.isnan(total) else total

    def _unroll(self, body, counters):
        for item in body:
            if isinstance(item, Loop):
                for value in np.ravel(self._value(item.values, counters)):
                    yield from self._unroll(item.body, counters | {item.counter: value})
            else:
                index = [self._positions(s, counters) for s in item.target.subscripts or ()]
                yield Node(item, counters, index or [np.zeros(1, int)])

    def _positions(self, subscript, counters):
        return np.ravel(self._value(subscript, counters)).astype(int) - 1

    def _read(self, name, index):
        array = self.arrays[name]
        for cell in itertools.product(*index):
            if np.isnan(array[cell]):
                node = self.owners[name, cell]
                if isinstance(node.relation, Stochastic):
                    value = self._law(node).draw(self.rng)
                else:
                    value = LINKS[node.relation.link](self._value(node.relation.value, node.counters))
                array[np.ix_(*node.index)] = np.reshape(value, [axis.size for axis in node.index])
        return np.squeeze(array[np.ix_(*index)])

    def _law(self, node):
        call, bounds = node.relation.distribution, node.relation.bounds
        law = DISTRIBUTIONS[call.name](*(self._value(argument, node.counters) for argument in call.arguments))
        if bounds is None:
            return law
        lower = self._value(bounds.lower, node.counters) if bounds.lower else -np.inf
        return Truncated(law, lower, self._value(bounds.upper, node.counters) if bounds.upper else np.inf)

    def _value(self, expression, counters):
        if isinstance(expression, Number):
            value = expression.value
        elif isinstance(expression, Variable) and expression.name in counters:
            value = counters[expression.name]
        elif isinstance(expression, Variable):
            shape = self.arrays[expression.name].shape
            pairs = zip(expression.subscripts or [None] * len(shape), shape, strict=True)
            value = self._read(expression.name, [self._positions(s, counters) if s else np.arange(n) for s, n in pairs])
        elif isinstance(expression, Chain):
            value = self._value(expression.first, counters)
            for name, operand in expression.rest:
                value = FUNCTIONS[name](value, self._value(operand, counters))
        else:
            value = FUNCTIONS[expression.name](*(self._value(a, counters) for a in expression.arguments))
        return np.asarray(value, float)
