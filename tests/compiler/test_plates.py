"""Which axes, loops and codes of a model are one set of things."""

import numpy as np
import pytest

from jaxgibbs.compiler.plates import find_plates
from jaxgibbs.language import walk
from jaxgibbs.language.parser import parse


def plate(plates, member):
    """`u:0` is an axis, and `g` the values of a variable."""
    name, _, position = member.partition(":")
    return plates.of_axis(name, int(position)) if position else plates.of_values(name)


@pytest.mark.parametrize(
    ("body", "groups"),
    [
        ("for (i in 1:N) { y[i] ~ dnorm(s[home[i]] - s[away[i]], 1) }", ["y:0 home:0 away:0", "s:0 home away"]),
        ("for (i in 1:N) { y[i] ~ dnorm(u[region[site[i]]], 1) }", ["y:0 site:0", "region:0 site", "u:0 region"]),
        ("for (i in 1:N) { k[i] <- g[i]; y[i] ~ dnorm(u[k[i]], 1) }", ["y:0 k:0 g:0", "u:0 k g"]),
        (
            "for (i in 1:S) { for (k in 1:na[i]) { r[i, k] ~ dnorm(d[t[i, k]] - d[t[i, 1]], 1) } }"
            "for (a in 1:T) { for (b in 1:T) { gain[a, b] <- d[a] - d[b] } }",
            ["r:0 t:0", "r:1 t:1", "d:0 t gain:0 gain:1"],
        ),
        ("for (i in 1:N) { y[i] ~ dcat(p[]) }; p[1:K] ~ ddirch(alpha[])", ["y:0", "y p:0 alpha:0"]),
        ("for (i in 1:N) { y[i] ~ dnorm(u[g[i]] * equals(g[i], h[i]), 1) }", ["y:0", "u:0 g h"]),
        ("for (j in 1:J) { for (i in 1:N) { m[i, j] <- g[i] == j } }", ["m:0 g:0", "m:1 g"]),
        ("for (j in 1:3) { u[j] ~ dnorm(0, 1); v[j] ~ dnorm(0, 1) }", ["u:0", "v:0"]),
        ("u[J] <- 0; v[J] <- 0", ["u:0", "v:0"]),
        ("for (i in 1:N) { y[i] ~ dnorm(u[id[i, 1]] + v[id[i, 2]], 1) }", ["u:0", "v:0", "y:0 id:0"]),
        ("for (i in 1:N) { y[i] ~ dnorm(inprod(X[i, ], b[]), 1) }", ["y:0 X:0", "X:1 b:0"]),
        (
            "for (i in 1:N) { y[i] ~ dnorm(m[i], 1) }; m <- e + u[g[]]; e <- X[, ] %*% b[]",
            ["y:0 X:0 g:0", "X:1 b:0", "g u:0"],
        ),
        ("y[1:K] ~ dmnorm(mu[], Q[, ]); d[1:M] <- x[2:K] - w[1:M]", ["y:0 mu:0 Q:0 Q:1", "d:0 w:0", "x:0"]),
        ("for (t in 2:T) { y[t] ~ dnorm(x[t - 1], 1) }", ["y:0", "x:0"]),
    ],
)
def test_use_alone_joins_plates(body, groups):
    plates = find_plates(parse(f"model {{ {body} }}", None))
    found = [{plate(plates, member) for member in group.split()} for group in groups]
    assert all(len(own) == 1 and None not in own for own in found)
    assert len(set().union(*found)) == len(groups)


def test_a_loop_runs_over_each_plate_that_its_counter_subscripts():
    program = parse(
        "data { for (j in 1:J) { z[j] <- x[j] } } model { for (j in 1:J) { u[j] ~ dexp(z[j]); v[j] ~ dexp(1) } }", None
    )
    plates, (relation, (loop,)) = find_plates(program, {"J": np.array(4.0)}), next(walk.relations(program.model))
    assert set(plates.of_loop(loop)) == {plates.of_axis("x", 0), plates.of_axis("v", 0)}
    assert plates.of_counter(relation, loop) is plates.of_axis("x", 0)
    assert plates.of_axis("x", 0).size == 4


def test_a_shared_prior_does_not_join_unrelated_labels():
    program = parse("model { a ~ dcat(p[]); b ~ dcat(q[]); p[1:2] ~ ddirch(one[]); q[1:2] ~ ddirch(one[]) }", None)
    plates = find_plates(program, {}, {"a": ("F", "M"), "b": ("no", "yes")})
    assert plates.of_values("a") is plates.of_axis("p", 0) is not plates.of_values("b")
