"""Each fault in a model or its data is a ModelError with the line, the node, the value and a remedy."""

import re

import numpy as np
import pytest
from model_generator import generate

import jaxgibbs as jg
from jaxgibbs.compiled.batch import split_batch

pytestmark = pytest.mark.filterwarnings("ignore:The model does not use")

NA = np.nan
DATA = {"y": [1, 2, 4], "n": [1, 0, 2], "M": [[1, 2], [3, 4]], "gappy": [1, NA, 3], "Dose": 1, "none": []}
LOOP = "for (i in 1:3)"

FAULTS = {
    "a ~ dgama(1, 1)": "Did you mean dgamma",
    "a <- expp(1)": "Did you mean exp",
    "a <- y(1)": "square brackets",
    "sqrt(a) <- 1": "unknown link function sqrt",
    "a ~ dnorm(0)": "takes 2 arguments, but has 1",
    "a <- sum()": "takes at least 1 argument",
    "a <- length(y, n)": "takes 1 argument",
    "a ~ dsum()": "takes at least 1 argument",
    "a <- dose": "The data has Dose",
    "for (i in 1:length(Y)) { Y[i] ~ dnorm(0, 1) }": "The data has y",
    "a <- sum(none)": "its data is empty",
    f"{LOOP} {{ none[i] ~ dnorm(0, 1) }}": "the data for none is empty",
    "K <- 2  for (i in 1:K) { a[i] <- 1 }": "K sets a loop bound",
    "for (i in 1:gappy[2]) { a[i] <- 1 }": "gappy[2] sets a loop bound",
    "for (i in 1:(3 / 2)) { a[i] <- 1 }": "is 1.5, which is not a whole number",
    "for (i in 1:exp(1000)) { a[i] <- 1 }": "is inf, which is not a whole number",
    "for (i in 1:y) { a[i] <- 1 }": "is not a scalar",
    "for (i in 1:0) { a[i] <- 1 }  b <- a[1]": "has an empty range",
    f"{LOOP} {{ i <- 1 }}": "loop counter i cannot be defined",
    f"{LOOP} {{ a[i] <- y[n[i]] }}": "is 0 when i = 2",
    f"{LOOP} {{ a[i] <- y[i + 1] }}": "is 4 when i = 3, but y has only 3",
    f"{LOOP} {{ a[i] <- sum(y[1:n[i]]) }}": "is 1:0 when i = 2, which is empty",
    f"{LOOP} {{ a[i] <- gappy[i] }}": "gappy[2] is NA in the data",
    f"{LOOP} {{ a <- i }}": "a is defined when i = 1 and again later",
    f"{LOOP} {{ y[i] <- i }}": "y[1] is computed with <-",
    "a[1] <- 1  a[1] ~ dnorm(0, 1)": "a[1] is defined twice",
    "a[1] <- 1  a[3] <- 1  b <- sum(a[])": "a[2] is used, but no relation defines it",
    "a[1] <- 1  a[1, 2] <- 1": "differ in their subscripts",
    "a[] <- y": "the extent of a is unknown",
    "a[1:3] <- 1": "the two sides differ in shape",
    "a[1:2] ~ dnorm(0, 1)": "Use a loop",
    "a ~ dnorm(y, 1)": "it needs a scalar there",
    "a <- M[1]": "has 1 subscript, but M is 2 x 2",
    "a <- y + M": "length 3 and 2 x 2",
    "a <- M %*% y": "cannot multiply 2 x 2 by length 3",
    "a <- sd(1)": "at least two values",
    "a <- inverse(M)": "is not a number",
    "a[1:3] ~ dmnorm(y, M)": "its mean has length 3",
    "y ~ dmnorm(n, M[c(1, 2, 1), c(1, 2, 1)])": "symmetric and positive definite",
    "a <- 1 / 0": "a is not a number",
    f"{LOOP} {{ a[i] <- log(n[i] - 1) }}": "a[2] is not a number when i = 2",
    f"b ~ dnorm(0, 1)  {LOOP} {{ a[i] <- b / n[i] }}": "the divisor n[i] is 0 when i = 2",
    "b ~ dnorm(0, 1)  a <- b / 0": "the divisor 0 is 0",
    f"{LOOP} {{ y[i] ~ dnorm(0, n[i]) }}": "the precision of y[2], n[i], is 0",
    "a ~ dunif(1, 1)": "a lower bound below its upper bound",
    "a ~ dnorm(0, 1) T(2, 1)": "the bounds of a are 2 and 1",
    "a ~ dbern(0.5) T(0,)": "cannot be bounded",
    f"p ~ dunif(0, 1)  {LOOP} {{ y[i] ~ dbern(p) }}": "y[2] is 2",
    f"p ~ dunif(0, 1)  {LOOP} {{ y[i] ~ dbin(p, 3) }}": "y[3] is 4, but here it must be at most 3",
    f"m ~ dnorm(0, 1)  {LOOP} {{ y[i] ~ dnorm(m, 1) T(2,) }}": "y[1] is 1, but here it must be at least 2",
    "p ~ ddirch(y)  y ~ dmulti(p, 6)": "directed cycle",
    "p ~ ddirch(c(1, 1, 1))  y ~ dmulti(p, 6)": "values that add up to its size",
    "gappy ~ dmulti(y, 6)": "partly observed and partly missing",
    "a ~ dpick(0.5, 1, 9)  y[1] ~ dnorm(a, 1)": "dbern",
    "a ~ dpois(1)  y[1] ~ dsum(2 * a, a)": "not all plain nodes",
    "a ~ dpois(1)  b ~ dnorm(0, 1)  y[1] ~ dsum(a, b)": "discrete and continuous",
    "a <- a + 1": "directed cycle through a",
    "a <- b  b <- c(a, 1)": "directed cycle",
    "a ~ dnorm(b, 1)  b <- 2 * a": "directed cycle through a",
    f"{LOOP} {{ a[i] <- a[4 - i] }}": "directed cycle through a[",
    f"{LOOP} {{ y[i] ~ dnorm(y[i], 1) }}": "directed cycle through y[1]",
    "y[1] ~ dnorm(y[2], 1)  y[2] ~ dnorm(a, 1)  a <- 2 * y[1]": "directed cycle through y[1], y[2], a",
    f"{LOOP} {{ y[i] ~ dnorm(m, 1) }}  m ~ dnorm(mean(y), 1)": "in a data { } block",
    "k ~ dnorm(0, 1)  a <- y[k]": "must be discrete",
    "k ~ dcat(y)  a <- sum(y[1:k])": "depends on an unknown node",
    "k ~ dbern(0.5)  y[1] ~ dnorm(n[k], 1)": "can be 0, which is not one of 1 to 3",
    "k ~ dcat(n + 1)  y[1] ~ dnorm(n[k * k], 1)": "can be 9",
    "k ~ dcat(n + 1)  y[1] ~ dnorm(gappy[k], 1)": "can select gappy[2], which has no value",
    "k ~ dcat(n + 1)  a[1] <- 1  a[3] <- 2  y[1] ~ dnorm(a[k], 1)": "can select a[2]",
    "k ~ dcat(n + 1)  y[1] ~ dnorm(sum(M[k,]), 1)": "can be 3",
    "var y[4]; model { a <- y[1] }": "declared as length 4, but its data is length 3",
    "data { a ~ dnorm(0, 1)  y[1] ~ dnorm(a, 1) } model { b <- a }": "only simulates forwards",
    "data { a ~ dunif(1, 2)  b <- log(-a) } model { b ~ dnorm(0, 1) }": "b is not a number in the data block",
}


def build(code, data=DATA):
    return jg.Model("\n" + (code if "model" in code else f"model {{ {code} }}"), data)


@pytest.mark.parametrize("code", FAULTS)
def test_a_fault_is_explained(code):
    with pytest.raises(jg.ModelError, match=re.escape(FAULTS[code])) as caught:
        build(code)
    assert caught.value.span.line == 2 and caught.value.remedy


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("k ~ dpois(0.1)  y[1] ~ dnorm(n[k + 1], 1)", "can pass 3"),
        ("a ~ dbern(0.5)  b ~ dbern(0.5 * (1 - a))  y[1] ~ dnorm(M[1 + a + b, 1], 1)", "can be 3"),
        ("k ~ dcat(c(1, 1, 0))  y[1] ~ dnorm(M[k, 1], 1)", "can be 3"),
    ],
)
def test_a_subscript_that_may_only_seem_to_leave_its_array_warns(code, words):
    with pytest.warns(jg.ModelWarning, match=f"line 2: .*{words}.*probability 0"):
        build(code)


def test_each_bad_data_set_of_a_batch_has_its_own_error():
    model = build(f"{LOOP} {{ b[i] ~ dexp(1)  y[i] ~ dpois(b[g[i]] / w[i]) }}", dict.fromkeys("ygw", (1, 2, 3)))
    good = [1, 2, 3]
    batch = {
        "y": [good, [1, -1, 3], good, good],
        "g": [good, good, [1, 2, 4], good],
        "w": [good, good, good, [0, 1, 1]],
    }
    rejected = split_batch(model._compiled, batch).rejected
    assert set(rejected) == {1, 2, 3}
    for dataset, words in {1: "y[2] is -1", 2: "can be 4 when i = 3", 3: "w[i] is 0 when i = 1"}.items():
        assert words in str(rejected[dataset])


@pytest.mark.parametrize(
    ("relations", "words"),
    [
        ("r <- log(m)  twice <- 2 * r", "r is not a number"),
        ("again ~ dnorm(0, m)  r <- 2 * again", r"the precision of again, m, is -"),
    ],
)
def test_a_value_that_turns_invalid_is_traced_to_its_node(relations, words):
    model = build(f"m ~ dnorm(0, 1)  y[1] ~ dnorm(m, 1)  {relations}")
    with pytest.raises(jg.ModelError, match=words):
        model.sample(draws=100, warmup=0, chains=1, seed=1, progress=False, check_convergence=False)


def mutated(case, rng):
    """With one token replaced by another of its kind or dropped, or one array of data spoilt."""
    data, kind = dict(case.data), rng.integers(5)
    if kind == 4:
        name = rng.choice(list(data))
        x = np.array(data[name], float, ndmin=1)
        spoilt = np.where(
            np.arange(x.size).reshape(x.shape) == rng.integers(x.size), rng.choice([NA, np.inf, 0, -1, 0.5]), x
        )
        data[name] = [spoilt, spoilt, x[1:], x[:1], x[:, None], np.stack([x, x]), x * NA][rng.integers(7)]
        return case.code, data
    pattern, others = [
        (r"(?<![\w.])[A-Za-z][\w.]*(?![\w.]*\()(\[[^][]*\])?", ["0", "1:2", "c(1, 2)"]),
        (r"(?<![\w.])\d[\d.]*", ["0", "-1", "0.5", "1:2", "i", "40"]),
        (r"(?<=\[)[^][]*(?=\])", ["", ",", "1:i", "i:N", "1"]),
        (r"\b\w+(?=\()", ["dsum", "dinterval", "dflat", "dsample", "drw1", "dpick", "sort", "rep", "t", "dim", "rank"]),
    ][kind]
    found = list(re.finditer(pattern, case.code))
    at = found[rng.integers(len(found))]
    return case.code[: at.start()] + rng.choice([m[0] for m in found] + others * 2) + case.code[at.end() :], data


@pytest.mark.filterwarnings("ignore::jaxgibbs.ModelWarning")
def test_a_spoilt_model_is_planned_or_refused_with_a_model_error():
    outcomes = set()
    for seed in range(30):
        case, rng = generate(seed), np.random.default_rng(seed)
        for _ in range(6):
            try:
                outcomes.add(bool(str(jg.Model(*mutated(case, rng)).plan())))
            except jg.ModelError:
                outcomes.add(False)
    assert outcomes == {True, False}
