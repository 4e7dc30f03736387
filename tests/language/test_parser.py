import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgibbs import limits
from jaxgibbs.errors import ModelSyntaxError
from jaxgibbs.language.parser import parse
from jaxgibbs.language.syntax import Call, Chain, Deterministic, Number, Stochastic
from jaxgibbs.language.walk import names, relations, variables

MODEL = """var mu[N], tau;
data { z <- sqrt(w) }
model {
  for (i in 1:N) {
    y[i] ~ dnorm(mu[i], tau) T(lo, )  # comment
    log(mu[i]) <- a + b[g[i], ] %*% x /* another */
  }
  tau = 1.E-3;
}
"""


def value(text):
    return parse(f"model {{ x <- {text} }}").model[0].value


def show(node):
    if node is None:
        return "_"
    if isinstance(node, Number):
        return f"{node.value:g}"
    if isinstance(node, Call):
        return f"{node.name}({' '.join(map(show, node.arguments))})"
    if isinstance(node, Chain):
        return "{" + " ".join([show(node.first), *(f"{op} {show(item)}" for op, item in node.rest)]) + "}"
    return node.name + (f"[{' '.join(map(show, node.subscripts))}]" if node.subscripts else "")


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("-2^2", "neg(^(2 2))"),
        ("2^-1*3", "{^(2 neg(1)) * 3}"),
        ("2**3^2", "^(2 ^(3 2))"),
        ("-1:2", ":(neg(1) 2)"),
        ("1:N-1", "{:(1 N) - 1}"),
        ("a-b+c*d/e", "{a - b + {c * d / e}}"),
        ("a-(b+c)", "{a - {b + c}}"),
        ("a*b%%c%/%d%*%e", "{a * {b %% c %/% d %*% e}}"),
        ("a||b&&c<d+1", "{a || {b && <(c {d + 1})}}"),
        ("!a==b&&c", "{!(==(a b)) && c}"),
        ("a*!b+c", "{{a * !(b)} + c}"),
        ("+a- -b", "{a - neg(b)}"),
        ("a < -1", "<(a neg(1))"),
        (".5+1.E-3+2.", "{0.5 + 0.001 + 2}"),
        ("x[]+M[,j,]+tau.c_1", "{x[_] + M[_ j _] + tau.c_1}"),
        ("f()+c(T,I[1],data,var(t))", "{f() + c(T I[1] data var(t))}"),
    ],
)
def test_expressions(text, tree):
    assert show(value(text)) == tree


def test_a_whole_program():
    program = parse(MODEL, "m.bug")
    assert [show(item) for item in program.declarations] == ["mu[N]", "tau"]
    assert program.data[0].span.text == "z <- sqrt(w)"
    (draw, loops), (link, _), (tau, outside) = relations(program.model)
    assert (draw.span.text, draw.span.place) == ("y[i] ~ dnorm(mu[i], tau) T(lo, )", "m.bug, line 5")
    assert (draw.bounds.kind, show(draw.bounds.lower), draw.bounds.upper) == ("T", "lo", None)
    assert ([loop.span.text for loop in loops], outside) == (["for (i in 1:N)"], ())
    assert (link.link, link.target.name, tau.link) == ("log", "mu", None)
    assert [variable.name for variable in variables(link.value)] == ["a", "b", "g", "i", "x"]
    assert names(program) == {"mu", "N", "tau", "z", "w", "y", "i", "lo", "a", "b", "g", "x"}


def test_spans_include_brackets():
    assert value("(a + b) * (c)").span.text == "(a + b) * (c)"


@pytest.mark.parametrize(
    "text",
    [
        "model; { y ~ dnorm(0, 1) I(0, ) }",
        "model line; { ; y ~ dnorm(0, 1)I(0,);; };",
        "{ y ~ dnorm(0, 1) %_% T(0, ) }",
        "model { y ~ dnorm(0, 1); T(0, ) }",
        "\ufeff# caf\u00e9 \ufffd\r\nmodel\u00a0{\r\n y ~ dnorm(0, 1)\r\n T(0, )\r\n}\r\n",
        "# old Mac\rmodel { y ~ dnorm(0, 1) T(0, ) }",
    ],
)
def test_other_habits(text):
    (relation,) = parse(text).model
    assert (show(relation.distribution), show(relation.bounds.lower)) == ("dnorm(0 1)", "0")


def test_t_and_i_are_variables_unless_a_round_bracket_follows():
    body = parse("model { y ~ dflat() T[1] ~ dbern(p) I <- 2 odd(z) <- 1 }").model
    assert [type(item) for item in body] == [Stochastic, Stochastic, Deterministic, Deterministic]
    assert (body[0].bounds, body[1].bounds, body[3].link) == (None, None, "odd")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("x <- a[i)", "found ')'"),
        ("if (a) { x <- 1 }", "ifelse"),
        ("x <- if (a) 1 else 2", "ifelse"),
        ("x <- a & b", "&&"),
        ("x <- a %in% b", "%*%"),
        ("D(x[1], t) <- -x[1]", "functions="),
        ("x ~ dnorm(0, 1) T(0)", "T(0, )"),
        ("x ~ dnorm(0, 1) T[0, ]", "round brackets"),
        ("x <- exp(a) T(0, )", "after a distribution"),
        ("x ~ dnorm(0, 1) + 2", "no arithmetic"),
        ("x ~ dnorm(mean = 0)", "by position"),
        ("x ~ mu", "a distribution"),
        ("log(x) ~ dnorm(0, 1)", "name of its own"),
        ("x <- TRUE", "1 for TRUE"),
        ("x <- 5L", "Write 5"),
        ("x <- 2b", "needs its *"),
        ("x <- 1e999", "too large"),
        ("x <- \u22121", "Type -"),
        ("x <- \u201ca\u201d", "quotes"),
        ("x <- step(a<-1)", "a < -1"),
        ("x < - 1", "without a space"),
        ("x <- a < b < c", "&&"),
        ("x <- dim(M)[1]", "only a name"),
        ("x <- M[1][2]", "M[i, j]"),
        ("x <- f(1, )", "a value after ','"),
        ("x <- exp(1))", "closes nothing"),
        ("x <- 1 // note", "#"),
        ("for (i in 1:N) x[i] <- 1", "braces"),
        ("for (i = 1:N) { }", "'in'"),
        ("/* open", "*/"),
        ("} x <- 1", "too many"),
        ("} list(N = 1)", "files of their own"),
    ],
)
def test_mistakes_give_their_line_and_a_remedy(line, words):
    with pytest.raises(ModelSyntaxError) as caught:
        parse(f"model {{\n{line}\n}}")
    assert words in str(caught.value)
    assert caught.value.span.line == 2 and caught.value.remedy


def test_an_unclosed_brace_is_reported_where_it_opens():
    with pytest.raises(ModelSyntaxError, match=r"(?s)^line 2: this '\{' is never closed.*starts on line 3"):
        parse("\nmodel {\n  for (i in 1:2) {\n    x[i] <- 1\n  y <- 2\n}\n")
    with pytest.raises(ModelSyntaxError, match=r"^line 1: this '\{'"):
        parse("data { x <- 1\nmodel { y <- 2 }")


@pytest.mark.parametrize(("text", "words"), [("", "'model'"), ("stacks.bug", "from_file"), (b"model {}", "bytes")])
def test_what_is_no_model(text, words):
    with pytest.raises(ModelSyntaxError, match=words):
        parse(text)


@pytest.mark.parametrize("opening", ["(", "f(", "x[", "-", "!", "+", "2^", "a||b&&c<d+e*f%%g:h("])
def test_deep_nesting_is_refused_quickly(opening):
    start = time.process_time()
    with pytest.raises(ModelSyntaxError, match="nested beyond"):
        value(opening * 100_000 + "1")
    assert time.process_time() - start < 1


def test_other_limits():
    with pytest.raises(ModelSyntaxError, match="nested beyond"):
        parse("model {" + "for (i in 1:2) {" * 5_000)
    with pytest.raises(ModelSyntaxError, match="nested beyond"):
        value("(" * 90 + "a" + "^2*b+c<d)" * 90)
    with pytest.raises(ModelSyntaxError, match="10 MiB"):
        parse(" " * (limits.MODEL_BYTES + 1))


def test_what_is_within_the_limits_is_read():
    depth = limits.NESTING
    assert len(list(variables(value("a+x*(" * depth + "a" + ")" * depth)))) == 2 * depth + 1
    assert len(list(variables(value("f(x[" * (depth // 2) + "i" + "])" * (depth // 2))))) == depth // 2 + 1
    assert len(value("+".join(f"b[{k}]*x[{k}]" for k in range(2_000))).rest) == 1_999


def test_the_parser_loads_no_array_library():
    # The package is stood in for, so that only the parser's own imports count.
    code = (
        "import importlib.util as u, sys; sys.modules['jaxgibbs'] = u.module_from_spec(u.find_spec('jaxgibbs'));"
        "import jaxgibbs.language.parser; print({'jax', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


PIECES = [*"()[]{},;~+-*/^:<>=!#%.\n 1x", "<-", "for", " in ", "model", "data", "var", "T(", "%_%", "/*", "&&"]


@given(
    st.lists(st.tuples(st.integers(0, len(MODEL)), st.integers(0, 9), st.sampled_from(PIECES) | st.text()), max_size=4)
)
def test_any_text_gives_a_tree_or_a_syntax_error(edits):
    text = MODEL
    for at, cut, piece in edits:
        text = text[:at] + piece + text[at + cut :]
    try:
        program = parse(text)
    except ModelSyntaxError as error:
        assert error.remedy and error.problem in str(error)
    else:
        assert all(item.target.name in item.span.text for item, _ in relations(program.model))
