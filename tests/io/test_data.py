import datetime
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxgibbs import limits
from jaxgibbs.errors import DataError, ModelWarning
from jaxgibbs.io.data import read_data, read_inits

NA = np.nan
MATRIX = [[1, 2, 3], [4, 5, 6]]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def write(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return write


def assert_values(values, **expected):
    assert set(values) == set(expected)
    for name, array in expected.items():
        assert_array_equal(values[name], np.array(array, dtype=float), strict=True)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (3, 3),
        (True, 1),
        (None, NA),
        (pd.NA, NA),
        (np.float32(0.5), 0.5),
        ([], []),
        (range(1, 3), [1, 2]),
        ([[1, None], (pd.NA, 4)], [[1, NA], [NA, 4]]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, NA]),
        ([np.ma.array([1, 2], mask=[0, 1]), np.array([3, 4])], [[1, NA], [3, 4]]),
        ([1, np.ma.masked], [1, NA]),
        (pd.Series([1, None], dtype="Int64"), [1, NA]),
        (pd.Series([True, None], dtype="boolean"), [1, NA]),
        (pd.DataFrame({"a": [1, 2], "b": pd.array([None, 4], dtype="Int64")}), [[1, NA], [2, 4]]),
        (["1.5", "NA", " 2 "], [1.5, NA, 2]),
    ],
)
def test_python_values(value, expected):
    data = read_data({"x": value, ".RNG.name": "base::Wichmann-Hill"})
    assert_values(data.values, x=expected)
    assert data.levels == {}


def test_jax_arrays():
    import jax

    assert_values(read_data({"x": jax.device_put(np.arange(2, dtype=np.float32))}).values, x=[0, 1])


def test_arrays_are_copied():
    x = np.ones(3)
    first = read_data({"x": x, "g": ["a"]})
    second = read_data(first)
    assert not np.shares_memory(x, first.values["x"])
    assert not any(np.shares_memory(first.values[name], second.values[name]) for name in "xg")
    assert second.levels == {"g": ("a",)}


def test_labels_become_codes():
    data = read_data({"g": ["b", None, "C", " a", "b"], "f": pd.Categorical(["hi", None, "lo"], ["lo", "mid", "hi"])})
    assert_values(data.values, g=[2, NA, 3, 1, 2], f=[3, NA, 1])
    assert data.levels == {"g": ("a", "b", "C"), "f": ("lo", "mid", "hi")}
    with pytest.warns(ModelWarning, match="'male' and 'Male'"):
        read_data({"sex": ["male", "Male"]})


def test_new_data_reuses_the_fitted_codes():
    levels = {"g": ("Ada", "Bob", "Cy"), "dose": ("2", "3", "10"), "h": ("x", "y"), "absent": ("z",)}
    data = read_data({"g": ["Cy", None, "Bob"], "dose": [10, 2], "h": [2]}, levels=levels)
    assert_values(data.values, g=[3, NA, 2], dose=[3, 1], h=[2])
    assert data.levels["g"] == levels["g"]
    with pytest.raises(DataError, match=r"(?s)label 'Bobb'.*mean 'Bob'"):
        read_data({"g": ["Bobb"]}, levels=levels)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([[1, 2], [3]], r"x\[1\] has 2 values but x\[2\] has 1"),
        ([1, [2]], r"x\[1\] is a single value"),
        ([[1, 2], [3, "oops"]], r"x\[2,2\] is 'oops'"),
        ([1, "n.d.", "n.d."], r"x\[2\] is 'n.d.'"),
        (["12%", "15%"], "not a plain number"),
        ([1j], "complex"),
        ({1, 2}, "set"),
        ({"a": {"u": 1}, "b": 2}, "named values"),
        (10**400, "too large"),
        (np.array(["2020-01-01"], dtype="datetime64[ns]"), "date"),
        (range(10**12), "limit"),
        (np.broadcast_to(0.0, (10**6, 10**6)), "limit"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_python_values(value, words):
    with pytest.raises(DataError, match=words):
        read_data({"x": value})


def test_sources_merge_unless_they_disagree(write):
    file = write("a.json", '{"N": 2, "y": [1, null]}')
    assert_values(read_data([file, None, {"N": 2}, pd.DataFrame({" z ": [3]})]).values, N=2, y=[1, NA], z=[3])
    with pytest.raises(DataError, match=r"N is given twice.*a\.json"):
        read_data([file, {"N": 3}])
    with pytest.raises(DataError, match="type int"):
        read_data([1, 2])


@pytest.mark.parametrize(
    "text",
    [
        '"x" <-\nstructure(c(1, 4, 2, 5, 3, 6), .Dim = as.integer(c(2,\n3)))',
        "x <- 0; `x` = structure(c(1L, 4L, 2L, 5L, 3L, 6L), dim = 2:3, dimnames = list(NULL, c('a', 'b', 'c')))",
        "x <- structure(.Data = c(1, 4, 2, 5, 3, 6), .Dim = c(2, 3))",
        "list(x = structure(c(1, 4, 2, 5, 3, 6), .Dim = c(2L, 3L)))",
        'd <- structure(list(structure(c(1, 4, 2, 5, 3, 6), .Dim = 2:3)), .Names = "x")',
        "\ufeff# WinBUGS\r\nlist(x = structure(.Data = c(1, 2, 3, # row\r\n 4, 5, 6), .Dim = c(2, 3)))",
        "x[,1] x[ , 2] x[,3]\n1 2 3\n\n4 5\n 6 # wrapped\nEND\n",
        "x[,3] x[,1]\n3 1\n6 4\nEND\nx[,2]\n2\n5\n",
        '{"x": [[1, 2, 3], [4, 5, 6]]}',
        '"x[,1]","x[,2]","x[,3]"\n1,2,3\n4,5,6\n',
    ],
)
def test_a_matrix_in_each_text_format(write, text):
    assert_values(read_data(write("data.txt", text)).values, x=MATRIX)


def test_winbugs_columns_merge_across_files(write):
    files = [write("1.txt", "n[] x[,1,2]\n7 1\n8 NA\nEND"), write("2.txt", "n[] x[,2,1]\n7 3\n8 4\nEND")]
    assert_values(read_data(files).values, n=[7, 8], x=[[[NA, 1], [3, NA]], [[NA, NA], [4, NA]]])


def test_what_current_r_writes(write):
    text = """a <- c(NA_real_, -Inf, 1e+05, TRUE, NaN, -1:1, 3:2)
    b <- c(u = 1.5, `v w` = -2); e <- numeric(0); n <- NULL; s <- 2L
    .RNG.seed <- 3
    d <- structure(list(f = structure(c(2L, NA, 1L), levels = c("lo", "hi"), class = "factor"),
      g = c("z", NA, "y\\u00e9")), class = "data.frame", row.names = c(NA, -3L))"""
    data = read_data(write("data.R", text))
    expected = {"a": [NA, -np.inf, 1e5, 1, NA, -1, 0, 1, 3, 2], "b": [1.5, -2], "e": [], "s": 2}
    assert_values(data.values, **expected, f=[2, NA, 1], g=[2, NA, 1])
    assert data.levels == {"f": ("lo", "hi"), "g": ("y\u00e9", "z")}


@given(st.lists(st.floats(allow_infinity=False, allow_nan=False) | st.none(), min_size=1))
def test_numbers_come_back_exactly(write, numbers):
    words = ["NA" if x is None else repr(x) for x in numbers]
    texts = {
        "x.R": f"x <- c({', '.join(words)})",
        "x.csv": "\n".join(["x", *words]),
        "x.json": json.dumps({"x": numbers}),
    }
    for name, text in texts.items():
        assert_values(read_data(write(name, text)).values, x=numbers)


def test_a_long_r_vector(write):
    x = np.arange(50_000) / 8
    assert_values(read_data(write("data.R", f"x <- c({', '.join(map(str, x.tolist()))})")).values, x=x)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("d.R", "\nx <- system('ls')", r"d\.R, line 2: system\(\) cannot"),
        ("d.R", "x <- c(1,\n2, oops)", "line 2: expected a number but found 'oops'"),
        ("d.R", "x <- c(1,\n2", "line 1: this '.' is never closed"),
        ("d.R", "x <- 1/2", "found '/'"),
        ("d.R", "x <- structure(1:5, dim = 2:3)", "2 x 3 do not fit the 5"),
        ("d.R", "x <- structure(1:6, 2:3)", "not named"),
        ("d.R", "d <- list(x = structure(.Data = 1:6, .Dim = 2:3))", "by row or by column"),
        ("d.R", "list(a = 1, a = 2)", "a twice"),
        ("d.R", "x <- 1:1e12", "limit"),
        pytest.param("d.R", "x <- " + "c(" * 100_000, "limit", id="deep R"),
        ("d.txt", "x[] y[]\n1 2\n3\n5 6\n7\nEND", "line 3: this row does not have 2"),
        ("d.txt", "x[] y[]\n1 2\n3 4o\nEND", r"line 3: y\[\] is '4o'"),
        ("d.txt", "x[,99999999,99999999]\n1\nEND", "limit"),
        ("d.json", '{"x": [1,\n NA]}', "line 2: invalid JSON"),
        ("d.json", '{"x": 1, "x": 2}', "x twice"),
        ("d.json", "[1, 2]", "does not name"),
        pytest.param("d.json", '{"x":' + "[" * 100_000, "limit|invalid JSON", id="deep JSON"),
        ("d.csv", "x,y\n1,2\n3,4\n5,six\n", r"d\.csv, row 4: y \(cell B4\) is 'six'"),
        ("d.csv", 'x,y\n1,"1,234"\n', "'1,234'"),
        ("d.csv", "x;y\n1;1.234\n2;950\n", "thousands or decimals"),
        ("d.csv", "x,y\n1,2\n3,4,5\n6,7\n", "cell C3"),
        ("d.csv", "x,x\n1,2\n", "2 columns are named 'x'"),
        ("d.csv", "1,2\n3,4\n", "numbers, not names"),
        ("d.csv", "g,y\na,1\nb,2\nTotal,3\n", "row 4 .* total"),
        ("d.csv", "g,y\na,1\nb,2\nSource: a survey\n", "row 4 .* note"),
        ("d.csv", "y\n1\n\n2\n", "row 3 is empty"),
        ("d.csv", "", "empty"),
        ("d.csv", "g,y\nRh\u00f4ne,1\n".encode("cp1252"), "not UTF-8"),
        ("d.csv", "x,y\n1,2\n".encode("utf-16"), "not UTF-8"),
        ("d.xlsx", "x,y\n1,2\n", "not an .xlsx"),
        ("d.rds", "", "dump"),
    ],
)
def test_bad_files(write, name, text, words):
    with pytest.raises(DataError, match=words):
        read_data(write(name, text))


def test_missing_and_oversized_files(write, monkeypatch):
    file = write("stacks.json", '{"N": 21}')
    with pytest.raises(DataError, match=r"Did you mean .*stacks\.json"):
        read_data(file.with_name("stack.json"))
    monkeypatch.setattr(limits, "DATA_BYTES", 5)
    with pytest.raises(DataError, match="larger than the limit"):
        read_data(file)


def test_npz_without_pickles(tmp_path):
    np.savez(tmp_path / "d.npz", x=MATRIX, N=2, g=["b", "a"])
    assert_values(read_data(tmp_path / "d.npz").values, x=MATRIX, N=2, g=[2, 1])
    np.savez(tmp_path / "d.npz", x=np.array([None]))
    with pytest.raises(DataError, match="Pickled"):
        read_data(tmp_path / "d.npz")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "lake,y\nLake George,1.5\nHancock,\nHancock,3\n"),
        ("t.csv", "\ufeff lake , y\r\n\r\nLake George ,1.5\r\n,\r\nHancock,NA\r\nHancock,3\r\n,\r\n"),
        ("t.csv", "sep=;\nlake;y\nLake George;1,5\nHancock;\nHancock;3"),
        ("t.csv", "Alligators by lake\n\nlake,y,\nLake George,1.5,\nHancock,,\nHancock,3,\n"),
        ("t.csv", '"","lake","y"\n"1","Lake George",1.5\n"2","Hancock",NA\n"3","Hancock",3\n'),
        ("t.tsv", "# note\nlake\ty\nLake George\t1,5\nHancock\t\nHancock\t3\n"),
        ("t.txt", 'lake  y\n"Lake George" 1.5\nHancock NA\nHancock   3\n'),
        ("t.json", '[{"lake": "Lake George", "y": 1.5}, {"lake": "Hancock"}, {"lake": "Hancock", "y": 3}]'),
    ],
)
def test_tables(write, name, text):
    data = read_data(write(name, text))
    assert_values(data.values, lake=[2, 1, 1], y=[1.5, NA, 3])
    assert data.levels == {"lake": ("Hancock", "Lake George")}


def test_one_column_with_decimal_commas(write):
    assert_values(read_data(write("t.csv", "y\n1,5\n2\n-0,25\n")).values, y=[1.5, 2, -0.25])


def test_a_workbook(tmp_path):
    frame = pd.DataFrame({"g": ["b", "a"], "y": [1.5, None], "ok": [True, False], "day": datetime.date(2020, 1, 2)})
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        frame.to_excel(book, index=False, startrow=2, startcol=1)
        book.sheets["Sheet1"]["A1"] = "A title"
    with pytest.warns(ModelWarning, match=r"day is left out.*cell E4"):
        assert_values(read_data(tmp_path / "t.xlsx").values, g=[2, 1], y=[1.5, NA], ok=[1, 0])


def test_a_workbook_with_notes_and_errors(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Read me": ["Exported today"]}).to_excel(book, sheet_name="Notes", index=False)
        pd.DataFrame({"x": [1, 2], "y": [3, "#DIV/0!"]}).to_excel(book, sheet_name="Data", index=False)
    with pytest.warns(ModelWarning) as caught:
        assert_values(read_data(tmp_path / "t.xlsx").values, x=[1, 2], y=[3, NA])
    assert "not 'Notes'" in str(caught[0].message) and "cell B3" in str(caught[1].message)


def test_only_needed_columns_must_be_sound(write):
    file = write("t.csv", "y,note,day\n1,2,2020-01-02\n3,ask,2020-01-03\n")
    with pytest.warns(ModelWarning, match="left out"):
        assert_values(read_data(file, needed={"y"}).values, y=[1, 3])
    with pytest.raises(DataError, match="is a date"), pytest.warns(ModelWarning, match="note"):
        read_data(file, needed={"day"})


def test_initial_values(write):
    assert read_inits(None, 2) == [{}, {}]
    first, second = read_inits({"b": [1, None], ".RNG.seed": 1}, 2)
    assert_values(second, b=[1, NA])
    assert not np.shares_memory(first["b"], second["b"])
    for inits in (
        [{"a": 1}, write("i.R", "a <- 2")],
        write("i.json", '[{"a": 1}, {"a": 2}]'),
        write("i.txt", "list(a = 1)\nlist(a = 2)"),
        write("j.R", "list(list(a = 1), list(a = 2))"),
    ):
        assert [chain["a"] for chain in read_inits(inits, 2)] == [1, 2]
        with pytest.raises(DataError, match=r"\(2\) is not the number of chains \(3\)"):
            read_inits(inits, 3)
    with pytest.raises(DataError, match="text"):
        read_inits({"a": "high"}, 1)


SAMPLES = {
    "f.R": 'N <- 2L\n`x` <- structure(c(1, NA, -3e2, 4:6), dim = 2:3)\nf <- structure(1:2, levels = c("a", "b"))\n',
    "f.txt": "list(N = 2, x = structure(.Data = c(1, 2, 3, 4), .Dim = c(2, 2)))\ny[] z[,1]\n1 2\n3 NA\nEND\n",
    "f.json": '{"N": 2, "x": [[1, null], [3.5, 4]], "g": ["a", "b"]}',
    "f.csv": 'g,y,"z[,2]"\na,1.5,2\n"b c",,3\n',
}
PIECES = [*"()[]{},;:=-#\"'`\\\n\t .0L", "<-", "NA", "NULL", "Inf", "c(", "list(", "c()", "END", "1e999", '"a"']


@pytest.mark.filterwarnings("ignore::jaxgibbs.errors.ModelWarning")
@given(
    st.sampled_from(sorted(SAMPLES)),
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 9), st.sampled_from(PIECES) | st.text()), max_size=4),
)
def test_any_file_gives_arrays_or_a_data_error(write, name, edits):
    text = SAMPLES[name]
    for at, cut, piece in edits:
        text = text[:at] + piece + text[at + cut :]
    try:
        data = read_data(write(name, text))
    except DataError as error:
        assert name in str(error)
    else:
        assert all(array.dtype == np.float64 for array in data.values.values())
