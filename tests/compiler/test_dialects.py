"""Ranges that JAGS and WinBUGS read differently, and the warning of observations that are never read."""

import pickle
import warnings

import numpy as np
import pytest

import jaxgibbs as jg
from jaxgibbs.compiler.dialects import choose_reading
from jaxgibbs.language.parser import parse
from jaxgibbs.language.ranges import both_readings

pytestmark = pytest.mark.filterwarnings("error::jaxgibbs.ModelWarning")

COIN = "model { for (i in 1 : seen + extra) { y[i] ~ dbern(p) }  p ~ dbeta(1, 1) }"
TOSSES = {"seen": 3, "extra": 3, "y": [1, 1, 1, 0, 0, 0]}


def built(code, data, **options):
    """The model, and the text of its warnings."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        model = jg.Model(code, data, **options)
    return model, [str(warning.message) for warning in seen]


def tosses(model):
    """How many observations the likelihood has: at p = 1/2, each adds log(1/2)."""
    return round(float(model.log_density({"p": 0.5})) / np.log(0.5))


@pytest.mark.parametrize(
    ("text", "jags", "winbugs"),
    [
        ("a : b + c", "(a : b) + c", "a:(b + c)"),
        ("a:b - 1", "(a:b) - 1", "a:(b - 1)"),
        ("a + 1:b", "a + (1:b)", "(a + 1):b"),
        ("1:n / 2", "(1:n) / 2", "1:(n / 2)"),
        ("a - 2 * b:c * 3 + (d)", "a - 2 * (b:c) * 3 + (d)", "(a - 2 * b):(c * 3 + (d))"),
        ("(a + 1):(b + c) - 1", "((a + 1):(b + c)) - 1", "(a + 1):((b + c) - 1)"),
        ("sum(n[1:k]) + 1:-m^2", "sum(n[1:k]) + (1:-m^2)", "(sum(n[1:k]) + 1):-m^2"),
    ],
)
def test_each_reading_means_what_its_brackets_say(text, jags, winbugs):
    def shape(node):
        if hasattr(node, "rest"):
            return shape(node.first), [(operator, shape(operand)) for operator, operand in node.rest]
        return (node.name, [shape(own) for own in node.arguments]) if hasattr(node, "arguments") else node.span.text

    def loop(values, dialect=None):
        return parse(f"model {{ for (i in {values}) {{ }} }}", dialect=dialect).model[0].values

    assert both_readings(loop(text)) == (jags, winbugs)
    assert (shape(loop(text, "jags")), shape(loop(text, "winbugs"))) == (shape(loop(jags)), shape(loop(winbugs)))


@pytest.mark.parametrize("text", ["1:n", "-1:n^2", "(1:n) + k", "1:(n + k)", "(1:n + k)", "c(1:n + k)", "1:2 + 3:4"])
def test_a_model_with_no_ambiguous_range_is_built_once(text):
    program, builds = parse(f"model {{ for (i in {text}) {{ x[{text}] <- 1:n + k }} }}"), []
    choose_reading(program, builds.append)
    assert builds == [program] and not program.ambiguous


def test_the_reading_that_uses_the_observations_is_taken_with_a_warning():
    model, (text,) = built(COIN, TOSSES)
    assert tosses(model) == 6
    assert all(part in text for part in ("(1 : seen) + extra", "1:(seen + extra)", "4 to 6", "1 to 6", "y[1]"))
    assert tosses(jg.Model(COIN, TOSSES, dialect="winbugs")) == 6
    model, (text,) = built(COIN, TOSSES, dialect="jags")
    assert tosses(model) == 3 and "never reads y[1:3]" in text


@pytest.mark.parametrize(
    ("code", "count", "warned"),
    [
        ("model { for (i in 1 : n - 1) { y[i] ~ dbern(p) }  y[n] ~ dbern(p) @ }", 6, None),
        ("model { y[1] ~ dbern(p)  for (i in 1:5 + 1) { y[i] ~ dbern(p) } @ }", 6, None),
        ("model { for (i in 1:2) { y[i] ~ dbern(p) }  for (i in 2 + 1 : n) { y[i] ~ dbern(p) } @ }", 6, None),
        ("model { for (j in 1:2) { for (i in 3 * j - 2 : n * j / 2) { y[i] ~ dbern(p) } } @ }", 6, None),
        ("var z[sum(y[1 : n - 1]) + 3]; model { for (i in 1:length(z)) { y[i] ~ dbern(p) } @ }", 6, None),
        ("model { for (i in 1:n + 0) { y[i] ~ dbern(p) } @ }", 6, None),
        ("model { for (i in 1:2 + 4) { y[i] ~ dbern(p) }  m <- mean(y[]) + n @ }", 6, "WinBUGS's reading is taken"),
        ("model { for (i in 1:n - 1) { y[i + 1] ~ dbern(p) } @ }", 6, "JAGS's reading is taken"),
        (
            "data { for (i in 1:3 + n / 2) { z[i] <- y[i] } } model { for (i in 1:3 + 3) { z[i] ~ dbern(p) } @ }",
            6,
            "WinBUGS's reading is taken",
        ),
    ],
)
def test_ranges_in_loops_declarations_and_the_data_block(code, count, warned):
    data = {"y": TOSSES["y"]} | ({"n": 6} if " n" in code or ":n" in code else {})
    model, texts = built(code.replace("@", "p ~ dbeta(1, 1)"), data)
    assert tosses(model) == count
    assert [warned in text for text in texts] == [True] * bool(warned)


@pytest.mark.parametrize(("dialect", "total"), [(None, 6), ("jags", 6), ("winbugs", 7)])
def test_a_subscript_that_leaves_out_no_observation_is_read_as_the_manual_says(dialect, total):
    code = "model { m ~ dnorm(sum(w[1:2 + 1]), 1) }"
    model, texts = built(code, {"w": [1, 2, 4]}, dialect=dialect)
    assert float(model.log_density({"m": float(total)})) == pytest.approx(-0.5 * np.log(2 * np.pi))
    assert len(texts) == (dialect is None)


def test_a_subscript_on_the_left_has_the_reading_that_fits():
    code = "model { for (i in 1:2) { y[i, 1 : k + 1] ~ dmulti(p[1 : k + 1], 2) } }"
    model, texts = built(code, {"k": 2, "y": [[1, 1, 0], [2, 0, 0]], "p": [0.5, 0.25, 0.25]})
    assert float(model.log_density({})) == pytest.approx(np.log(0.25 * 0.25)) and not texts


def test_only_the_chosen_readings_warnings_are_shown():
    code = "model { for (i in 1 : 2 + 1) { y[i] ~ dnorm(v[k], 1) }  k ~ dpois(1) }"
    _, texts = built(code, {"y": [1, 2, 3], "v": [1, 2]})
    assert ["probability 0" in text for text in texts] == [True, False]


def test_if_neither_reading_builds_the_error_has_both_faults():
    with pytest.raises(jg.ModelError, match=r"(?s)is 0 when i = 0.*1:\(n - 1\), fails too.*y\[2\]"):
        jg.Model(COIN.replace("seen + extra", "n - 1"), {"n": 3, "y": [1, 7]})
    with pytest.raises(jg.ModelError, match='"jags" or "winbugs"'):
        jg.Model(COIN, TOSSES, dialect="stan")


def test_an_observation_cannot_count_twice():
    with pytest.raises(jg.ModelError, match=r"y\[3\] is defined twice"):
        jg.Model("model { for (i in 1:3) { y[i] ~ dbern(p) }  y[3] ~ dbern(p)  p ~ dbeta(1, 1) }", {"y": [1, 0, 1]})


def test_the_choice_is_kept():
    model, _ = built(COIN, TOSSES)
    assert tosses(pickle.loads(pickle.dumps(model))) == 6
    # Afresh, JAGS's reading would be taken here, as it leaves out nothing that is observed.
    blanked = model.with_data({"y": [None] * 3 + [0] * 3})
    assert tosses(blanked.with_data({"y": TOSSES["y"]})) == 6

    run = {"draws": 300, "warmup": 10, "seed": 1, "progress": False, "check_convergence": False}
    batch = model.sample_batch({"y": [[1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0]]}, **run)
    # Independent draws with an sd below 0.17. JAGS's reading would give 0.2 twice.
    np.testing.assert_allclose(batch["posterior"]["p"].mean(["chain", "draw"]), [0.5, 0.125], atol=4 * 0.17 / 1200**0.5)
    fit = model.sample(**run)
    assert np.isfinite(model.predict(fit, seed=1)["posterior_predictive"]["y"].values).sum() == 1200 * 6
    other, _ = built(COIN, TOSSES, dialect="jags")
    with pytest.raises(jg.ModelError, match="same dialect"):
        other.extend(fit, 10)
    with pytest.raises(jg.ModelError, match='dialect="winbugs"'):
        other.predict(fit)


def test_labelled_axes_pair_off_under_the_chosen_reading():
    code = "model { y[1 : k + 1] ~ dmulti(p[1 : k + 1], 2) }"
    model, _ = built(code, {"k": 2, "y": {"a": 2, "b": 0, "c": 0}, "p": {"c": 0.2, "b": 0.3, "a": 0.5}})
    assert float(model.log_density({})) == pytest.approx(np.log(0.25))


def test_readings_that_agree_settle_nothing():
    model = jg.Model(COIN, TOSSES | {"seen": 6, "extra": 0})
    with pytest.warns(jg.ModelWarning, match="WinBUGS's reading is taken"):
        assert tosses(model.with_data(TOSSES)) == 6
    with pytest.raises(jg.ModelError, match=r"1:\(seen \+ extra\)"):
        model.sample_batch({"seen": [3, 3], "extra": [3, 3]})


GRID = np.ones((4, 3))


@pytest.mark.parametrize(
    ("code", "y", "named"),
    [
        ("for (i in 1:4) { y[i] ~ @ }", [1] * 6, "y[5:6]"),
        ("for (i in 2:4) { y[i] ~ @ }", [1] * 5, "y[1], y[5]"),
        ("for (i in 1:4) { y[i] ~ @ }", [1, 1, 1, 1, None, 1], "y[6]"),
        ("for (i in 1:3) { for (t in f[i]:3) { y[i, t] ~ @ } }", GRID, "y[4,]"),
        ("for (i in 1:4) { for (t in 1:2) { y[i, t] ~ @ } }", GRID, "y[,3]"),
        ("for (i in 1:2) { for (k in (2 * i - 1):(2 * i)) { y[k] ~ @ } }", [1] * 5, "y[5]"),
        ("for (i in 1:3) { y[i, ] ~ dmulti(f[1:3], 3) }", GRID, "y[4,]"),
        ("for (i in 1:2) { for (j in (i + 1):3) { y[i, j] ~ @ } }", np.ones((4, 4)), "y[4,]"),
        ("for (i in 2:4) { for (t in 1:3) { y[i, t] ~ @ } }", GRID, "y[1,]"),
        # One triangle of a table of pairs.
        ("for (i in 1:3) { for (j in (i + 1):4) { y[i, j] ~ @ } }", np.ones((4, 4)), None),
        ("for (i in 2:4) { for (j in 1:(i - 1)) { y[j, i] ~ @ } }", np.ones((4, 4)), None),
        # Padding, a lag, and a hold-out that the model scores.
        ("for (i in 1:4) { y[i] ~ @ }", [1, 1, 1, 1, None], None),
        ("for (i in 2:4) { y[i] ~ dnorm(m * y[i - 1], 1) }", [1] * 4, None),
        ("for (i in 1:3) { y[i] ~ @ }  error <- y[4] - m", [1] * 4, None),
        # Cells up to the first capture. The second animal is first caught on the last occasion.
        ("for (i in 1:4) { for (t in (f[i] + 1):3) { y[i, t] ~ @ } }", GRID, None),
        ("for (i in 1:3) { for (t in (f[i] + 1):4) { y[t, i] ~ @ } }", GRID, None),
        ("for (i in 1:3) { for (t in 2:4) { y[t, i] ~ @ } }", GRID, None),
        ("for (i in 1:4) { for (t in 2:3) { y[i, t] ~ @ } }", GRID, None),
        ("for (i in 1:2) { for (k in (3 * i - 1):(3 * i)) { y[k] ~ @ } }", [1] * 6, None),
        # Rows of different lengths, and a switch for each row.
        ("for (i in 1:4) { for (t in 1:min(f[i], 2)) { y[i, t] ~ @ } }", GRID, None),
        ("for (i in 1:4) { for (k in 1:equals(f[i], 1)) { y[i] ~ @ } }", [1] * 4, None),
    ],
)
def test_rows_that_are_never_read(code, y, named):
    code = f"model {{ {code.replace('@', 'dnorm(m, 1)')}  m ~ dnorm(f[1], 1) }}"
    _, texts = built(code, {"y": y, "f": [1, 3, 2, 3]})
    assert [f"never reads {named}," in text for text in texts] == [True] * bool(named)


@pytest.mark.parametrize(("made", "warnings_"), [("y[1]", 0), ("mean(y)", 0), ("y[2]", 1), ("length(y)", 1)])
def test_the_data_block_may_be_what_reads_a_row(made, warnings_):
    code = f"data {{ c <- {made} }} model {{ for (i in 2:3) {{ y[i] ~ dnorm(m, 1) }}  m ~ dnorm(c, 1) }}"
    assert len(built(code, {"y": [1, 2, 3]})[1]) == warnings_
