"""Text and labelled data, as a model reads them: one set of codes for each plate, and alignment by label."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxgibbs as jg
from jaxgibbs.errors import DataError, ModelWarning
from jaxgibbs.io.coding import labels_of, read_for, read_further
from jaxgibbs.io.data import read_data
from jaxgibbs.language.parser import parse

pytestmark = pytest.mark.filterwarnings("error::jaxgibbs.errors.ModelWarning")

GAMES = "for (i in 1:N) { d[i] ~ dnorm(s[home[i]] - s[away[i]], 1) }; for (j in 1:J) { s[j] ~ dnorm(0, 1) }"
SITES = "for (i in 1:N) { y[i] ~ dnorm(u[site[i]], 1) }; for (j in 1:J) { u[j] ~ dnorm(height[j], 4) }"
DESIGN = "for (i in 1:N) { y[i] ~ dnorm(inprod(X[i, ], b[]), 1) }; for (k in 1:2) { b[k] ~ dnorm(m[k], 1) }"
LINE = "for (i in 1:N) { y[i] ~ dnorm(b * x[i], 1) }; b ~ dnorm(0, 1)"
ROWS = {"N": 4, "J": 3, "site": ["yew", "ash", "oak", "yew"], "y": [3.0, 1.0, 2.0, 3.5]}
HEIGHT = {"yew": 30.0, "ash": 10.0, "oak": 20.0}
NA = np.nan


def program(body):
    return parse(f"model {{ {body} }}", None)


def read(body, *sources):
    return read_for(program(body), list(sources))


def further(body, fitted, source, **options):
    return read_further(program(body), read(body, fitted), source, **options)


def check(data, **expected):
    for name, values in expected.items():
        assert_array_equal(data.values[name], values, err_msg=name)


def test_columns_that_subscript_one_array_share_their_codes(tmp_path):
    (tmp_path / "away.csv").write_text("away,d\nAyr,1\nCork,2\n")
    data = read(GAMES, pd.DataFrame({"home": ["Cork", "Bath"]}), tmp_path / "away.csv")
    check(data, home=[3, 2], away=[1, 3])
    assert data.levels["home"] == data.levels["away"] == ("Ayr", "Bath", "Cork")


def test_the_arms_of_a_network_share_their_codes(tmp_path):
    (tmp_path / "arms.csv").write_text('"t[,1]","t[,2]","t[,3]"\nplacebo,aspirin,\naspirin,heparin,warfarin\n')
    body = "d[ref] <- 0; for (i in 1:2) { for (k in 2:n[i]) { y[i, k] ~ dnorm(d[t[i, k]] - d[t[i, 1]], 1) } }"
    check(read(body, tmp_path / "arms.csv", {"ref": "placebo"}), t=[[3, 1, NA], [1, 2, 4]], ref=3)


def test_categories_keep_their_order_when_pooled():
    home, away = pd.Categorical(["z", "m"], ["z", "m"]), pd.Categorical(["b", "m"], ["m", "b"])
    assert read(GAMES, {"home": home, "away": away}).levels["away"] == ("z", "m", "b")
    assert read(GAMES, {"home": home, "away": ["a", "z"]}).levels["away"] == ("z", "m", "a")
    with pytest.raises(DataError, match="orders conflict: away has 'm', 'z'; home has 'z', 'm'"):
        read(GAMES, {"home": home, "away": pd.Categorical(["m", "z"])})
    with pytest.warns(ModelWarning, match="'ayr' and 'Ayr'"):
        read(GAMES, {"home": ["Ayr"], "away": ["ayr"]})


TABLE = pd.DataFrame({"site": list(HEIGHT), "height": list(HEIGHT.values())})


@pytest.mark.parametrize(
    "source",
    [
        {"height": HEIGHT},
        {"height": pd.Series(HEIGHT)},
        {"height": pd.Series(HEIGHT.values(), pd.CategoricalIndex(list(HEIGHT)))},
        {"height": xr.DataArray(list(HEIGHT.values()), {"site": list(HEIGHT)})},
        xr.Dataset({"height": ("site", list(HEIGHT.values()))}, {"site": list(HEIGHT)}),
        read_data({"height": HEIGHT}),
        TABLE,
        TABLE.set_index("site"),
        TABLE.rename(columns={"site": "name"}),
        TABLE.astype({"site": "category"}),
        ("t.csv", "site,height\nyew,30\nash,10\noak,20\n"),
        ("t.csv", '"","height"\n"yew",30\n"ash",10\n"oak",20\n'),
        ("t.txt", '"height"\n"yew" 30\n"ash" 10\n"oak" 20\n'),
        ("t.json", '{"height": {"yew": 30, "ash": 10, "oak": 20}}'),
        ("t.R", "height <- c(yew = 30, ash = 10, oak = 20)"),
        ("t.R", 'height <- structure(c(30, 10, 20), .Names = c("yew", "ash", "oak"))'),
        ("t.R", 'height <- structure(c(30, 10, 20), dim = 3L, dimnames = list(c("yew", "ash", "oak")))'),
        (
            "t.R",
            'd <- structure(list(height = c(30, 10, 20)), class = "data.frame", row.names = c("yew", "ash", "oak"))',
        ),
    ],
)
def test_group_level_data_is_aligned_by_label(source, tmp_path):
    if isinstance(source, tuple):
        (tmp_path / source[0]).write_text(source[1])
        source = tmp_path / source[0]
    check(read(SITES, ROWS, source), site=[3, 1, 2, 3], height=[10, 20, 30])
    again = further(SITES, ROWS | {"height": [0, 0, 0]}, source, refit=True)
    check(again, height=[10, 20, 30])
    assert "site" not in again.values


@pytest.mark.parametrize(
    ("height", "words"),
    [
        ({"yew": 1, "ash": 2}, "height has no value for 'oak'"),
        (HEIGHT | {"elm": 1}, "height has the label 'elm', which no case has"),
        ({"Yew": 1, "ash": 2, "oak": 3}, "'Yew', which differs only in case or spacing from 'yew'"),
        ({"a": 1, "b": 2, "c": 3}, "height has the label 'a', which site does not"),
        (pd.Series(1.0, ["yew", "ash", "oak", "oak"]), "'oak' more than once"),
    ],
)
def test_labels_that_do_not_match(height, words):
    with pytest.raises(DataError, match=words):
        read(SITES, ROWS, {"height": height})


def test_a_group_without_cases():
    data = read(SITES, ROWS | {"J": 4, "height": HEIGHT | {"elm": 15}})
    check(data, site=[4, 1, 3, 4], height=[10, 15, 20, 30])


def test_nested_groups_and_both_axes_of_a_matrix():
    body = """for (i in 1:N) { y[i] ~ dnorm(u[region[site[i]]] + km[site[i], port[i]], 1) }
        for (r in 1:2) { u[r] ~ dnorm(0, 1) }"""
    km = pd.DataFrame([[33, 31, 32], [13, 11, 12], [23, 21, 22]], ["yew", "ash", "oak"], ["yew", "ash", "oak"])
    sites = pd.DataFrame({"site": ["yew", "ash", "oak"], "region": ["north", "south", "north"]})
    rows = pd.DataFrame({"site": ROWS["site"], "port": ROWS["site"][::-1], "y": ROWS["y"]})
    for matrix in (km, km.to_dict("index"), xr.DataArray(km)):
        check(read(body, rows, sites, {"km": matrix}), region=[2, 1, 1], km=[[11, 12, 13], [21, 22, 23], [31, 32, 33]])


def test_numbered_groups():
    rows = ROWS | {"site": [3, 1, 2, 3]}
    check(read(SITES, rows, {"height": pd.Series({3: 30, 1: 10, 2: 20})}), height=[10, 20, 30])
    check(read(SITES, rows, TABLE.assign(site=[3, 1, 2])), site=[3, 1, 2, 3], height=[10, 20, 30])
    check(read(SITES, rows, {"height": pd.Series([10, 20, 30], [2, 0, 1])}), height=[10, 20, 30])


def test_as_many_cases_as_groups_changes_nothing():
    check(read(SITES, {"site": [3, 1, 2], "y": [0, 0, 0], "height": [1, 2, 3]}), height=[1, 2, 3])
    check(read(SITES, {"site": list("cab"), "y": [0, 0, 0], "height": [1, 2, 3]}), height=[1, 2, 3])
    check(read(SITES, TABLE.assign(y=[1, 2, 3])), site=[3, 1, 2], y=[1, 2, 3], height=[10, 20, 30])


def test_unlabelled_data_beside_reordered_data_is_pointed_out():
    body = SITES.replace("4)", "area[j])")
    check(read(body, ROWS, {"height": HEIGHT, "area": [1, 1, 1]}), height=[10, 20, 30])
    with pytest.warns(ModelWarning, match="height is put in the order 'ash', 'oak', 'yew'.* area has none"):
        read(body, ROWS, {"height": HEIGHT, "area": [1, 2, 3]})


def test_cases_are_aligned_with_each_other():
    y = pd.Series([1, 2, 3], ["c", "a", "b"])
    check(read(LINE, {"y": y, "x": y.sort_index()}), y=[1, 2, 3], x=[1, 2, 3])
    tables = [pd.DataFrame({"id": list("cab"), "y": [1, 2, 3]}), pd.DataFrame({"id": list("abc"), "x": [2, 3, 1]})]
    check(read(LINE, *tables), x=[1, 2, 3])
    for index in (pd.date_range("2020", periods=3), pd.Index([7, 8, 9], name="id")):
        check(read(LINE, {"y": y.set_axis(index), "x": y.set_axis(index)[::-1]}), x=[1, 2, 3])
    with pytest.raises(DataError, match="same row numbers"):
        read(LINE, {"y": pd.Series([1, 2, 3]), "x": pd.Series([1, 2, 3])[::-1]})
    with pytest.raises(DataError, match="x has the label 'd', which y does not"):
        read(LINE, {"y": y, "x": y.rename({"a": "d"})})


def test_wide_tables_go_by_position():
    body = "for (i in 1:1) { for (t in 1:2) { y[i, t] ~ dnorm(x[i, t], 1) } }"
    data = read(body, {"y": pd.DataFrame({"y2": [1], "y1": [2]}), "x": pd.DataFrame({"x2": [3], "x1": [4]})})
    check(data, y=[[1, 2]], x=[[3, 4]])


def test_the_columns_of_a_design_matrix():
    frame = pd.DataFrame({"weight": [1, 2], "age": [3, 4]}, ["Ann", "Bob"])
    fitted = {"X": frame, "y": [0, 0], "m": {"age": 7, "weight": 8}}
    check(read(DESIGN, fitted), m=[8, 7])
    new = pd.DataFrame({"age": [5], "weight": [6]}, ["Cy"])
    check(further(DESIGN, fitted, {"X": new}, set_aside=["y"]), X=[[6, 5]])
    check(further(DESIGN, fitted, {"X": frame[::-1]}, refit=True), X=[[1, 3], [2, 4]])
    other = {"X": new.set_axis(["income", "height"], axis=1)}
    with pytest.raises(DataError, match="X has the label 'income', which the fitted X does not"):
        further(DESIGN, fitted | {"m": [0, 0]}, other, set_aside=["y"])
    check(further(DESIGN, fitted | {"m": [0, 0]}, other, refit=True), X=[[5, 6]])


@pytest.mark.parametrize(
    ("body", "column", "values", "levels"),
    [
        ("for (i in 1:3) { g[i] ~ dpois(1) }", [0, 1, 0], [0, 1, 0], None),
        ("for (i in 1:3) { g[i] ~ dbern(0.5) }", [False, True, True], [0, 1, 1], None),
        ("for (i in 1:3) { y[i] ~ dnorm(g[i], 1) }", ["5", "10", "20"], [5, 10, 20], None),
        ("for (i in 1:3) { y[i] <- u[g[i]] }; for (j in 1:4) { u[j] ~ dexp(1) }", [4, 1, 2], [4, 1, 2], None),
        ("for (i in 1:3) { y[i] <- u[g[i]] }; for (j in 1:3) { u[j] ~ dexp(1) }", [4, 1, 2], [3, 1, 2], "1 2 4"),
        ("for (i in 1:3) { y[i] <- u[g[i]] }; for (j in 1:max(g)) { u[j] ~ dexp(1) }", [90, 0, 0], [2, 1, 1], "0 90"),
    ],
)
def test_a_category_of_numbers(body, column, values, levels):
    data = read(body, {"g": pd.Categorical(column)})
    check(data, g=values)
    assert data.levels.get("g") == (levels and tuple(levels.split()))
    check(further(body, {"g": pd.Categorical(column)}, {"g": pd.Categorical(column[:1])}), g=values[:1])
    check(further(body, {"g": pd.Categorical(column)}, {"g": column[:1]}), g=values[:1])


def test_groups_named_by_numbers_align_their_data():
    rows = ROWS | {"site": pd.Categorical([205, 101, 102, 205])}
    check(read(SITES, rows, {"height": pd.Series({205: 30, 101: 10, 102: 20})}), height=[10, 20, 30])
    check(read(SITES, rows, TABLE.assign(site=[205, 101, 102])), height=[10, 20, 30])


DOSES = ["5 mg", "10 mg", "20 mg"]


@pytest.mark.parametrize(
    ("statement", "column", "words"),
    [
        ("y[i] ~ dnorm(b * g[i], 1)", DOSES, "g is text .* computes with it"),
        ("k[i] <- g[i]; z[i] <- log(k[i])", DOSES, "g is text .* computes with it"),
        ("g[i] ~ dpois(1)", DOSES, "computes with it"),
        ("y[i] ~ dnorm(b * g[i], 1)", ["a", "a", "a"], "computes with it"),
        ("g[i] ~ dbern(p)", ["no", "yes", "no"], "g == 'yes'"),
        ("y[i] ~ dnorm(g[i] > 1, 1)", DOSES, "their order"),
        ("g[i] ~ dordered.logit(0, c[])", DOSES, "their order"),
        ("y[i] ~ dnorm(equals(g[i], 0), 1)", ["F", "M", "F"], "none of its codes is 0: 'F' is 1, 'M' is 2"),
    ],
)
def test_text_is_no_number(statement, column, words):
    with pytest.raises(DataError, match=words):
        read(f"for (i in 1:3) {{ {statement} }}", {"g": column})


@pytest.mark.parametrize(
    ("statement", "column", "codes"),
    [
        ("y[i] ~ dnorm(b * (g[i] - 1), 1)", ["M", "F", "M"], [2, 1, 2]),
        ("k[i] <- (g[i] - 1) * 2 + h[i]; y[i] ~ dnorm(u[k[i]], 1)", DOSES, [3, 1, 2]),
        ("y[i] ~ dnorm(b * equals(g[i], 2) / length(g) * max(g), 1)", DOSES, [3, 1, 2]),
        ("y[i] ~ dnorm(step(g[i] - 2), 1)", pd.Categorical(DOSES, DOSES), [1, 2, 3]),
    ],
)
def test_codes_may_be_used_as_codes(statement, column, codes):
    check(read(f"for (i in 1:3) {{ {statement} }}", {"g": column}), g=codes)


def test_further_data_keeps_the_codes():
    fitted = ROWS | {"height": HEIGHT}
    check(further(SITES, fitted, {"site": pd.Categorical(["yew", "oak"], ["yew", "oak", "elm"])}), site=[3, 2])
    new = further(SITES, fitted, {"site": ["elm", "oak"], "J": 4, "height": {"elm": 15} | HEIGHT})
    check(new, site=[4, 2], height=[10, 20, 30, 15])
    for label in ("Oak", "o ak"):
        with pytest.raises(DataError, match=f"'{label}', which differs only in case or spacing from 'oak'"):
            further(SITES, fitted, {"site": [label], "J": 4})
    with pytest.raises(DataError, match=r"(?s)'oaks', which the fitted data does not.*mean 'oak'.*raise the number"):
        further(SITES, fitted, {"site": ["oaks"]})
    with pytest.raises(DataError, match="x has the new label 'other', but the model computes with it"):
        further(LINE, {"x": ["F", "M"]}, {"x": ["other"]})
    check(further(LINE, {"x": ["F", "M"]}, {"x": ["M"]}), x=[2])


def test_a_batch_is_aligned_on_every_axis():
    heights = pd.DataFrame([HEIGHT, {"yew": 3, "ash": 1, "oak": 2}], ["first", "second"])
    sites = {"second": ["oak"] * 4, "first": ["yew"] * 4}
    batch = further(SITES, ROWS | {"height": HEIGHT}, {"height": heights, "site": sites}, batch=True)
    check(batch, height=[[10, 20, 30], [1, 2, 3]], site=[[3] * 4, [2] * 4])
    listed = {"height": [heights.iloc[0], heights.iloc[1][::-1]]}
    check(further(SITES, ROWS | {"height": HEIGHT}, listed, batch=True), height=[[10, 20, 30], [1, 2, 3]])


@pytest.mark.parametrize(
    ("body", "labelled"),
    [
        ("for (i in 1:N) { y[i] ~ dnorm(u[i, a[i]], 1) }", {"u1": "A 2"}),
        ("y ~ dnorm(u[a[1]], 1); for (j in 1:2) { u[j] ~ dnorm(m[j], 1) }; s <- sum(m[])", {"u0": "A 2", "m0": "A 2"}),
        ("y ~ dnorm(u[a[1]] + m[1], 1); for (j in 1:2) { u[j] ~ dexp(1); m[j] ~ dexp(1) }", {"u0": "A 2"}),
        ("y ~ dnorm(u[a[1]], u[b[1]]); for (j in 1:2) { u[j] ~ dexp(1); m[j] ~ dexp(1) }", {"u0": "A B", "m0": "A B"}),
        ("y ~ dnorm(u[a[1]], m[b[1]]); for (j in 1:2) { u[j] ~ dexp(1); m[j] ~ dexp(1) }", {"u0": "A 2", "m0": "B 2"}),
        ("y ~ dnorm(u[a[1] + 1], 1)", {}),
        ("for (a in 1:2) { u[a] ~ dnorm(0, 1) }", {}),
    ],
)
def test_labels_reach_only_the_axes_that_mean_them(body, labelled):
    found = labels_of(program(body), read(body, {"a": ["A"], "b": ["B"]}), {"u": (2, 2), "m": (2,)})
    assert {f"{name}{k}": " ".join(labels) for (name, k), labels in found.items()} == labelled


def test_many_rows_are_coded_as_few_are():
    codes = np.random.default_rng(1).integers(3, size=200_000)
    frame = pd.DataFrame({"site": np.array(["ash", "oak", "yew"])[codes], "y": 0.0})
    check(read(SITES, frame, TABLE), site=codes + 1, height=[10, 20, 30])


@pytest.fixture(scope="module")
def model():
    return jg.Model(f"model {{ {SITES} }}", [ROWS, TABLE])


def test_every_call_aligns_its_values(model):
    u, ordered = {"oak": 2.0, "yew": 3.0, "ash": 1.0}, [1.0, 2.0, 3.0]
    assert model.log_density({"u": pd.Series(u)}) == model.log_density({"u": np.array(ordered)})
    assert_array_equal(model._compiled.arranger.inits({"u": u}, 1)[0]["u"], ordered)
    prior = model.simulate(2, ["u"], seed=1, fixed={"u": u})["prior"]["u"]
    assert prior.isel(chain=0, draw=0).to_series().to_dict() == u
    with pytest.raises(DataError, match="u has no value for 'ash'"):
        model.sample(inits={"u": {"oak": 1, "yew": 1}})


def test_the_mode_is_that_of_each_label(model):
    swapped = pickle.loads(pickle.dumps(model.with_data({"N": 1, "site": ["oak"], "y": [25.0]})))
    table = swapped.optimize(fixed={"u": {"yew": 1, "oak": None, "ash": 2}}).table().iloc[:, 0]
    assert_allclose(table["u[oak]"], 21, rtol=1e-5)
    with pytest.raises(DataError, match="height has no value for 'elm'"):
        model.with_data({"site": ["elm"] * 4, "J": 4})


def test_a_misspelt_label_fails_only_its_data_set(model):
    with pytest.warns(ModelWarning):
        estimate = model.optimize_batch({"site": [["Oak"] * 4, ["oak"] * 4, ["elm"] * 4]})
    assert list(estimate.converged) == [False, True, False]
    assert "'Oak'" in estimate.message[0] and "'oak'" in estimate.message[0]
    assert_allclose(estimate.table().loc[(2, "u[oak]")].iloc[0], (9.5 + 80) / 8, rtol=1e-5)


def test_a_refit_may_replace_all_the_groups():
    body, fitted = SITES.replace("height[j]", "0"), ROWS
    assert further(body, fitted, {"site": list("cbac")}, refit=True).levels["site"] == ("a", "b", "c")
    check(further(body, fitted, {"site": ["yew", "oak"], "J": 2}, refit=True), site=[2, 1])
    with pytest.raises(DataError, match="room for only 3"):
        further(SITES, ROWS | {"height": [1, 2, 3]}, {"site": list("cbac")}, refit=True)
    with pytest.warns(ModelWarning, match="'ash', 'oak', 'yew', 'elm', new labels last"):
        further(SITES, ROWS, {"site": ["elm"], "J": 4, "height": [1, 2, 3, 4]}, refit=True)


def test_groups_named_by_numbers_keep_their_order():
    assert read(GAMES, {"home": pd.Categorical([101, 20]), "away": [9, 20]}).levels["away"] == ("20", "101", "9")
    assert read(GAMES, {"home": pd.Categorical([20, 101], [101, 20])}).levels["home"] == ("101", "20")


@pytest.mark.parametrize("zero", ["", "for (k in 1:2) { zero[k] <- 0 }"])
def test_two_design_matrices_may_share_a_prior(zero):
    body = f"""for (i in 1:1) {{ y[i] ~ dnorm(inprod(X[i, ], b[]), exp(inprod(Z[i, ], c[]))) }}
        b[1:2] ~ dmnorm(zero[], P[, ]); c[1:2] ~ dmnorm(zero[], P[, ]); {zero}"""
    frames = {"X": pd.DataFrame({"one": [1], "age": [2]}), "Z": pd.DataFrame({"dose": [3], "one": [1]})}
    data = read(body, frames, {"P": np.eye(2)} | ({} if zero else {"zero": [0, 0]}))
    found = labels_of(program(body), data, {"b": (2,), "c": (2,)})
    assert (found["b", 0], found["c", 0]) == (("one", "age"), ("dose", "one"))
