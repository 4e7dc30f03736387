"""What summarises the fitted cases stays as fitted, however it is spelt, and all else follows the new data."""

import numpy as np
import pytest
from scipy import stats
from test_predict import fit_at, flat

import jaxgibbs as jg

X = np.array([4.0, 1, 9, 2, 7, 13])
NEW = np.array([20.0, 3])
PRIOR = "b ~ dnorm(0, 1)"


def value(model, fit, data, name="mu", **options):
    """Of a variable that no fresh draw affects."""
    draws = flat(model.predict(fit, data, monitor=name, seed=1, **options), name)
    assert (draws == draws[0]).all()
    return draws[0]


@pytest.mark.parametrize(
    ("steps", "term", "right"),
    [
        ("sx <- sum(x[]); m <- sx / N", "x[i] - m", NEW - 6),
        ("sx <- sum(x[])", "(N * x[i] - sx) / length(x)", NEW - 6),
        ("s <- sort(x[]); m <- s[trunc((N + 1) / 2)]", "x[i] - m", NEW - 4),
        ("s[1:N] <- sort(x[1:N]); h <- N / 2; m <- mean(s[h:(h + 1)])", "x[i] - m", NEW - 5.5),
        ("o <- order(x); for (k in 1:N) { s[k] <- x[o[k]] }", "x[i] / s[N]", NEW / 13),
        ("", "x[i] - sum(x) / count", NEW - 6),
        ("", "x[i] - inprod(x[], ones[]) / N", NEW - 6),
        ("for (k in 1:N) { w[k] <- 1 / N }; m <- w %*% x", "x[i] - m", NEW - 6),
        ("s[1] <- x[1]; for (k in 2:N) { s[k] <- s[k - 1] + x[k] }", "x[i] - s[N] / N", NEW - 6),
        ("s[1] <- 0; for (k in 1:N) { s[k + 1] <- s[k] + x[k] }; m <- s[N + 1] / N", "x[i] - m", NEW - 6),
        (
            "for (k in 1:N) { q[k] <- pow(x[k] - mean(x), 2) }; v <- sum(q) / (N - 1)",
            "x[i] / sqrt(v)",
            NEW / X.std(ddof=1),
        ),
        ("z <- (x - min(x)) / (max(x) - min(x))", "z[i]", (NEW - 1) / 12),
        ("", "log(x[i] / pow(prod(x), 1 / N))", np.log(NEW / stats.gmean(X))),
        ("", "x[i] - x[1] + i - (N + 1) / 2", NEW - 4 + np.array([1, 2]) - 3.5),
        ("for (k in 1:N) { time[k] <- k }", "i - mean(time)", [-2.5, -1.5]),
        ("ends[1, 1] <- min(x); ends[1, 2] <- max(x)", "x[i] - mean(ends)", NEW - 7),
        ("r <- rank(x)", "r[i] / N", [7 / 6, 3 / 6]),
        ("", "sum(step(x[i] - x[]))", [6, 2]),
        ("for (j in 1:N) { for (k in 1:N) { below[j, k] <- step(x[j] - x[k]) } }", "sum(below[i, ])", [6, 2]),
        ("for (k in 1:N) { f[k] <- b * x[k] }", "(f[i] - mean(f[])) / b", NEW - 6),
        ("", "sum(x[1:i])", [20, 23]),  # a case's own history
        ("c[1] <- x[1]; for (k in 2:N) { c[k] <- c[k - 1] + x[k] }", "c[i]", [20, 23]),
    ],
)
def test_a_summary_of_the_cases_stays_as_fitted(steps, term, right):
    code = f"model {{ {PRIOR}; {steps} \n for (i in 1:N) {{ mu[i] <- b * ({term}); y[i] ~ dnorm(mu[i], 1) }} }}"
    old, new = {"N": 6, "x": X, "y": X, "ones": np.ones(6), "count": 6}, {"N": 2, "x": NEW, "count": 2}
    old, new = ({name: x for name, x in own.items() if name in code} for own in (old, new))
    assert value(jg.Model(code, old), fit_at(b=2), new) == pytest.approx(2 * np.array(right))


def test_a_data_block_that_standardises_both_sides():
    code = """data {
      N <- length(y); my <- mean(y); sy <- sd(y)
      for (i in 1:length(y)) { zy[i] <- (y[i] - my) / sy }
      for (j in 1:2) {
        m[j] <- sum(x[, j]) / N
        for (i in 1:length(y)) { z[i, j] <- (x[i, j] - m[j]) / sd(x[, j]) }
      }
    } model {
      for (i in 1:N) { e[i] <- inprod(z[i, ], b); zy[i] ~ dnorm(e[i], 1); mu[i] <- my + sy * e[i] }
      for (j in 1:2) { b[j] ~ dnorm(0, 1); slope[j] <- b[j] * sd(y) / sd(x[, j]) }
    }"""
    x, new = np.c_[X, X**2], np.c_[NEW, -NEW]
    model, fit = jg.Model(code, {"x": x, "y": 3 * X}), fit_at(b=[1, 2])
    slope = 3 * X.std() / x.std(axis=0) * [1, 2]
    assert value(model, fit, {"x": new}) == pytest.approx(18 + (new - x.mean(axis=0)) @ slope)
    assert value(model, fit, {"x": new}, "slope") == pytest.approx(slope)


@pytest.mark.parametrize(
    "means",
    [
        "m[j] <- sum(x[] * equals(g[], j)) / sum(equals(g[], j))",
        "for (i in 1:N) { own[j, i] <- equals(g[i], j) * x[i] }; total[j] <- sum(own[j, ]); m[j] <- total[j] / n[j]",
        "m[j] <- mean(x[first[j]:(first[j] + n[j] - 1)])",
    ],
)
def test_fitted_groups_keep_their_means_and_a_new_group_has_its_own(means):
    code = f"""model {{ {PRIOR}
      for (j in 1:J) {{ {means} }}
      for (i in 1:N) {{ mu[i] <- b * (x[i] - m[g[i]]); y[i] ~ dnorm(mu[i], 1) }}
    }}"""
    old = {"N": 6, "J": 2, "x": X, "y": X, "g": [1, 1, 2, 2, 2, 2], "n": [2, 4], "first": [1, 3]}
    new = {"N": 3, "J": 3, "x": [10, 20, 40], "g": [2, 3, 3], "n": [0, 1, 2], "first": [1, 1, 2]}
    old, new = ({k: x for k, x in own.items() if k in "NJxyg" or f"{k}[j]" in means} for own in (old, new))
    assert value(jg.Model(code, old), fit_at(b=1), new) == pytest.approx([10 - 7.75, -10, 10])


def test_a_subject_keeps_its_mean_at_new_times():
    code = f"""model {{ {PRIOR}
      for (i in 1:N) {{
        total[i] <- sum(x[i, ])
        for (t in 1:T) {{ mu[i, t] <- b * (x[i, t] - total[i] / T); y[i, t] ~ dnorm(mu[i, t], 1) }}
      }}
    }}"""
    x, fit = X.reshape(2, 3), fit_at(b=1)
    model, new = jg.Model(code, {"N": 2, "T": 3, "x": x, "y": x}), {"T": 2, "x": [[0, 2], [4, 8]]}
    assert value(model, fit, new, cases="same") == pytest.approx(new["x"] - x.mean(axis=1, keepdims=True))
    assert value(model, fit, new, cases="new") == pytest.approx(np.array([[-1, 1], [-2, 2]]))
    with pytest.raises(jg.DataError, match='cases="same"'):
        model.predict(fit, new)


@pytest.mark.parametrize("effect", ["u[g[i]] - mean(u[])", "centred[g[i]]"])
def test_a_new_group_does_not_move_the_mean_of_the_fitted_effects(effect):
    code = f"""model {{
      for (j in 1:J) {{ u[j] ~ dnorm(0, 1); centred[j] <- u[j] - total / J }}; total <- sum(u)
      for (i in 1:N) {{ mu[i] <- {effect}; y[i] ~ dnorm(mu[i], 1) }}
    }}"""
    model = jg.Model(code, {"N": 2, "J": 2, "g": [1, 2], "y": [0, 0]})
    result = model.predict(fit_at(u=[10, 20]), {"N": 3, "J": 3, "g": [1, 2, 3]}, monitor=["mu", "u"], seed=1)
    assert flat(result, "mu") == pytest.approx(flat(result, "u") - 15)


def test_a_row_of_a_design_matrix_reads_the_new_groups():
    code = """model {
      for (j in 1:J) { u[j] ~ dnorm(0, 1) }
      for (i in 1:N) { mu[i] <- inprod(Z[i, ], u[]) + u[g[i]]; y[i] ~ dnorm(mu[i], 1) }
    }"""
    model = jg.Model(code, {"N": 2, "J": 2, "Z": np.eye(2), "g": [1, 2], "y": [0, 0]})
    result = model.predict(fit_at(u=[10, 20]), {"N": 1, "J": 3, "Z": [[0, 1, 2]], "g": [1]}, ["mu", "u"], 1)
    assert flat(result, "mu")[:, 0] == pytest.approx(flat(result, "u") @ [1, 1, 2])


@pytest.mark.parametrize("response", ["y[i, 1:3] ~ dmulti(mu[i, ], 3)", "for (k in 1:3) { y[i, k] ~ dpois(mu[i, k]) }"])
def test_a_normalising_constant_follows_the_new_covariates(response):
    code = f"""model {{ {PRIOR}
      for (i in 1:2) {{
        for (k in 1:3) {{ w[i, k] <- exp(b * x[i, k]); mu[i, k] <- w[i, k] / sum(w[i, ]) }}
        {response}
      }}
    }}"""
    model, new = jg.Model(code, {"x": X.reshape(2, 3), "y": np.ones((2, 3))}), np.log([[1, 1, 2], [1, 2, 5]])
    assert value(model, fit_at(b=1), {"x": new}) == pytest.approx(np.array([[2, 2, 4], [1, 2, 5]]) / 8)


def test_results_follow_the_new_cases_unless_they_repeat_a_summary():
    code = f"""model {{ {PRIOR}
      for (i in 1:N) {{ mu[i] <- b * (x[i] - mean(x[])); y[i] ~ dnorm(mu[i], 1) }}
      out[1] <- sum(mu[]) / N; out[2] <- b * sum(x[]); out[3] <- b * max(x[]); out[4] <- N * b * mean(x[1:N])
      out[5] <- -b * sum(x[]) / N; out[6] <- mu[1]
    }}"""
    model = jg.Model(code, {"N": 6, "x": X, "y": X})
    assert value(model, fit_at(b=2), {"N": 2, "x": NEW}, "out") == pytest.approx([11, 46, 40, 24, -12, 28])


def test_sums_over_other_things_than_the_cases_follow_the_new_data():
    code = """model {
      for (i in 1:3) { mu[i] <- p * sum(price[]) / 1000; y[i] ~ dbern(mu[i]) }; p ~ dbeta(1, 1)
      for (t in 1:H) { factor[t] <- pow(1 + rate, -t) }
      out[1] <- p * sum(factor[]); out[2] <- mu[1]
    }"""
    model, fit = jg.Model(code, {"y": [0, 1, 1], "H": 3, "rate": 1, "price": [100, 200, 300]}), fit_at(p=0.5)
    assert value(model, fit, {"rate": 0}, "out") == pytest.approx([1.5, 0.3])
    assert value(model, fit, {"H": 2, "price": [10, 30]}, "out") == pytest.approx([0.375, 0.02])


def test_a_group_mean_may_be_written_inside_the_loop_over_cases():
    code = f"""model {{ {PRIOR}
      for (j in 1:J) {{ a[j] <- 0 }}
      for (i in 1:N) {{
        mu[i] <- a[g[i]] + b * (x[i] - inprod(x[], equals(g[], g[i])) / sum(equals(g[], g[i]))); y[i] ~ dnorm(mu[i], 1)
      }}
    }}"""
    model = jg.Model(code, {"N": 6, "J": 2, "x": X, "y": X, "g": [1, 1, 2, 2, 2, 2]})
    new = {"N": 3, "J": 3, "x": [10, 20, 40], "g": [2, 3, 3]}
    assert value(model, fit_at(b=1), new) == pytest.approx([10 - 7.75, -10, 10])


def test_the_mean_of_a_covariate_includes_its_fitted_imputations():
    code = f"""model {{ {PRIOR}; m ~ dflat()
      for (i in 1:N) {{ x[i] ~ dnorm(m, 1); mu[i] <- b * (x[i] - mean(x[])); y[i] ~ dnorm(mu[i], 1) }}
    }}"""
    model = jg.Model(code, {"N": 3, "x": [1, None, 2], "y": [0, 0, 0]})
    assert value(model, fit_at(b=1, x=[1, 9, 2]), {"N": 2, "x": NEW}) == pytest.approx(NEW - 4)


def test_the_number_of_cases_may_come_from_dim():
    code = f"""data {{ D <- dim(x) }} model {{ {PRIOR}
      for (i in 1:D[1]) {{ mu[i] <- b * (x[i, 1] - sum(x[, 1]) / D[1]); y[i] ~ dnorm(mu[i], 1) }}
    }}"""
    assert value(jg.Model(code, {"x": np.c_[X, X], "y": X}), fit_at(b=1), {"x": np.c_[NEW, NEW]}) == pytest.approx(
        NEW - 6
    )


def test_a_multinomial_keeps_the_total_that_is_its_size():
    code = "model { for (i in 1:2) { n[i] <- sum(y[i, ]); y[i, 1:2] ~ dmulti(p[], n[i]) }; p[1:2] ~ ddirch(c(1, 1)) }"
    result = jg.Model(code, {"y": [[1, 2], [30, 40]]}).predict(fit_at(p=[1, 0]))
    assert (flat(result, "y", "posterior_predictive") == [[3, 0], [70, 0]]).all()
