"""Text as the times of a series needs an order."""

import pandas as pd
import pytest

import jaxgibbs as jg

WALKS = [
    "s[1] ~ dnorm(0, 1); for (t in 2:3) { s[t] ~ dnorm(s[t - 1], 1) }",
    "s[1] ~ dnorm(0, 1); for (t in 2:3) { s[t] ~ dnorm(m[t], 1); m[t] <- 0.5 * s[t - 1] }",
    "s[1] <- 0; for (t in 1:2) { s[t + 1] <- s[t] + e[t]; e[t] ~ dnorm(0, 1) }",
    "for (t in 1:3) { s[t] <- sum(e[1:t]); e[t] ~ dnorm(0, 1) }",
]


def labels(walk, when):
    code = f"model {{ for (i in 1:3) {{ y[i] ~ dnorm(s[when[i]], 1) }}; {walk} }}"
    return jg.Model(code, {"y": [1, 2, 3], "when": when})._compiled.labels["s", 0]


@pytest.mark.parametrize("walk", WALKS)
def test_months_need_their_order(walk):
    months = ["Jan", "Feb", "Mar"]
    with pytest.raises(jg.DataError, match=r"when is text, and the model .* order 'Feb', 'Jan'"):
        labels(walk, months)
    assert labels(walk, pd.Categorical(months, months)) == tuple(months)


def test_text_that_sorts_by_time_needs_none():
    for times in [
        ("2019-12", "2020-01", "2020-02"),
        ("wk08", "wk09", "wk10"),
        ("2019Q4", "2020Q1", "2020Q2"),
        ("1 low", "2 mid", "3 high"),
        ("A", "B", "C"),
    ]:
        assert labels(WALKS[0], list(times[::-1])) == times
    for times in [["wk8", "wk9", "wk10"], ["12/2019", "01/2020", "02/2020"]]:
        with pytest.raises(jg.DataError, match="that of a series"):
            labels(WALKS[0], times)


def test_cumulative_probabilities_need_the_order_of_the_categories():
    cells = "p[1] <- q[1]; for (k in 2:3) { p[k] <- q[k] - q[k - 1] }"
    cuts = "for (k in 1:2) { q[k] <- ilogit(k - b) }; q[3] <- 1; b ~ dnorm(0, 1)"
    with pytest.raises(jg.DataError, match="'high', 'low', 'mid'"):
        jg.Model(f"model {{ for (i in 1:3) {{ y[i] ~ dcat(p[]) }}; {cells}; {cuts} }}", {"y": ["low", "mid", "high"]})


def test_a_running_total_is_no_series():
    total = "a[1] <- u[1]; for (j in 2:3) { a[j] <- a[j - 1] + u[j] }"
    centred = "for (j in 1:3) { u[j] ~ dnorm(0, 1); s[j] <- u[j] - a[3] / 3 }"
    assert labels(f"{total}; {centred}", ["oak", "ash", "yew"]) == ("ash", "oak", "yew")
