"""Input past the stated limits is refused before it is built, and long generated models compile."""

import subprocess
import sys

import numpy as np
import openpyxl
import pytest

import jaxgibbs as jg
from jaxgibbs.graph.evaluate import Evaluator

TOO_LARGE = [
    "model { for (i in 1:1e12) { x[i] <- 1 } }",
    "model { for (i in 1:1e5) { for (j in 1:1e5) { x[i, j] <- 1 } } }",
    "model { x[1e10] <- 1 }",
    "model { x[1e5, 1e5] <- 1 }",
    "model { x[1e300] <- 1 }",
    "var x[1e6, 1e6]; model { y <- 1 }",
    "model { x <- sum(1:1e12) }",
    "model { x <- sum(rep(1, 1e12)) }",
    "model { v <- 1:1e5  for (i in 1:1e5) { x[i] <- sum(v * i) } }",
    "model { v <- 1:1e5  for (i in 1:1e5) { x[i] <- sum(v[1:i]) } }",
    "model { v <- 1:1e5  for (i in 1:1e5) { x[i] <- sum(c(v, i)) } }",
    "model { for (i in 1:1e5) { x[i, 1:1e5] <- 1:1e5 } }",
    "model { M[1, 1] <- 1  x <- sum(M[rep(1, 1e5), rep(1, 1e5)]) }",
    "model { x <- " + "(" * 100_000 + "1" + ")" * 100_000 + " }",
    "model { x <- " + "-" * 100_000 + "1 }",
    "model { " + "for (i in 1:1) { " * 10_000 + "x <- 1" + " }" * 10_001,
]

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30, 4 * 2**30))
import jaxgibbs as jg
for code, data in [*((line, None) for line in sys.stdin), ("model { y <- x[1] }", sys.argv[1])]:
    try:
        print(jg.Model(code, data))
    except jg.ModelError as error:
        print(error.problem)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")
def test_huge_input_is_refused_under_a_memory_cap(tmp_path):
    (tmp_path / "data.R").write_text("x <- 1:1e12")
    command = [sys.executable, "-c", CAPPED, str(tmp_path / "data.R")]
    done = subprocess.run(command, input="\n".join(TOO_LARGE), capture_output=True, text=True, check=True)
    problems = done.stdout.splitlines()
    assert len(problems) == len(TOO_LARGE) + 1
    assert [problem for problem in problems if "limit" not in problem and "nested" not in problem] == []


def value_of_r(code, data, b):
    joint = jg.Model(code, data)._compiled.joint
    (latent,) = joint.latents
    return Evaluator.on_host({latent.leaf: np.array(b, float, ndmin=1)})(joint.value(joint.arrays["r"]))


def test_a_sum_of_2000_terms():
    rng = np.random.default_rng(1)
    x, b = rng.normal(size=(5, 2000)), rng.normal(size=2000)
    terms = " + ".join(f"b[{j}] * x[i, {j}]" for j in range(1, 2001))
    code = f"""model {{ for (j in 1:2000) {{ b[j] ~ dnorm(0, 1) }}
        for (i in 1:5) {{ r[i] <- {terms}  y[i] ~ dnorm(r[i], 1) }} }}"""
    np.testing.assert_allclose(value_of_r(code, {"x": x, "y": np.zeros(5)}, b), x @ b)


@pytest.mark.parametrize("name", ["a{}", "a[{}]"])
def test_a_chain_of_2000_relations_written_backwards(name):
    links = [f"{name.format(k + 1)} <- {name.format(k)} + 1" for k in range(2000, 0, -1)]
    code = f"model {{ y ~ dnorm(r, 1)  r <- {name.format(2001)}  {'  '.join(links)}  {name.format(1)} ~ dnorm(0, 1) }}"
    assert value_of_r(code, {"y": 0}, 0.5) == 2000.5


def test_a_long_cycle_is_found():
    links = [f"a[{k}] <- a[{k % 200 + 1}] + 1" for k in range(1, 201)]
    with pytest.raises(jg.ModelError, match="directed cycle"):
        jg.Model(f"model {{ {'  '.join(links)} }}")


def test_a_stray_cell_far_out_in_a_workbook_is_refused_and_a_formatted_one_is_not(tmp_path):
    book = openpyxl.Workbook()
    for row in (["y"], [1.5], [2.5]):
        book.active.append(row)
    book.active["XFD100000"].number_format = "0.00"
    book.save(tmp_path / "data.xlsx")
    code = "model { for (i in 1:length(y)) { y[i] ~ dnorm(m, 1) }  m ~ dnorm(0, 1) }"
    assert "m: one normal draw" in str(jg.Model(code, tmp_path / "data.xlsx").plan())
    book.active["XFD100000"] = "x"
    book.save(tmp_path / "data.xlsx")
    with pytest.raises(jg.DataError, match="XFD100000"):
        jg.Model(code, tmp_path / "data.xlsx")
