"""Tables from R's write.table(), and the hexadecimal numbers of dump() and dput(). R 4 wrote the samples."""

import numpy as np
import pytest

from jaxgibbs.errors import DataError
from jaxgibbs.io.data import read_data

DEFAULT = '"x" "y" "g"\n"1" 1 2.1 "New York"\n"2" 2 NA "a, b"\n"3" 3 6 "say \\"hi\\""\n'
TABS = '"x"\t"y"\t"g"\n"1"\t1\t2.1\t"New York"\n"2"\t2\tNA\t"a, b"\n"3"\t3\t6\t"say \\"hi\\""\n'
WRITTEN = {
    "default": DEFAULT,
    "tabs": TABS,
    "commas": TABS.replace("\t", ","),
    "decimal commas": DEFAULT.replace("2.1", "2,1"),
    "semicolons": TABS.replace("\t", ";").replace("2.1", "2,1"),
    "empty NA": DEFAULT.replace("NA", ""),
    "empty NA between tabs": TABS.replace("NA", ""),
    "doubled quotes": DEFAULT.replace('\\"', '""'),
    "col.names = NA": '"" ' + DEFAULT,
    "no row names": DEFAULT.replace('"1" ', "").replace('"2" ', "").replace('"3" ', ""),
    "named rows": DEFAULT.replace('"1"', '"Mazda RX4"').replace('"2"', '"Valiant"'),
    "spaces at the ends": DEFAULT.replace("\n", "  \n"),
    "aligned": TABS.replace("\t", "   "),
}


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="d.txt"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_data(tmp_path / name)

    return read_text


@pytest.mark.parametrize("form", WRITTEN)
def test_write_table_with_each_option(read, form):
    data = read(WRITTEN[form])
    np.testing.assert_equal(data.values, {"x": [1, 2, 3], "y": [2.1, np.nan, 6], "g": [2, 1, 3]})
    assert data.levels == {"g": ("a, b", "New York", 'say "hi"')}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x y\n1 5 2.1\n2 7 NA\n", {"x": [5, 7], "y": [2.1, np.nan]}),
        ("x\ty\ngene A\t5\t2.1\ngene B\t7\t3\n", {"x": [5, 7], "y": [2.1, 3]}),
        ("  x   y\n4 5 2.1\n9 7 6.0\n", {"x": [5, 7], "y": [2.1, 6]}),
        ('"y"\n"1" 2,1\n"2" 6\n', {"y": [2.1, 6]}),
        ("y\n1 2.1\n2 6\n", {"y": [2.1, 6]}),
        ('"x" "y"\n"1" 5 2.1\n', {"x": [5], "y": [2.1]}),
        ('"x"\t"y"\n"1"\t5\t\n"2"\t7\t\n', {"x": [5, 7], "y": [np.nan, np.nan]}),
        ('"x" "p"\n"1" 5 "a\\b"\n"2" 7 "c\\"\n', {"x": [5, 7], "p": [1, 2]}),
        # These only look as if they had row names.
        ("Trial\nx\ty\n1\t5\n2\t7\n", {"x": [1, 2], "y": [5, 7]}),
        ('"Trial"\n"x","y"\n1,5\n2,7\n', {"x": [1, 2], "y": [5, 7]}),
        ("x;y\n1;5;\n2;7;\n", {"x": [1, 2], "y": [5, 7]}),
        ('"x","y"\n"1","5",\n"2","7",\n', {"x": [1, 2], "y": [5, 7]}),
        ('"x" "y"\n1  5\n2  7\n', {"x": [1, 2], "y": [5, 7]}),
        ("x,y\n1, 5\n2, 7\n", {"x": [1, 2], "y": [5, 7]}),
        ("season\nSpring 2020\nFall 2020\n", {"season": [2, 1]}),
    ],
)
def test_row_names_are_told_from_a_first_column(read, text, values):
    np.testing.assert_equal(read(text).values, values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,y\n1,2,5\n2,3,1\n", "column without a name"),
        ('"1" 1 NA "a"\n"2" 2 3 "b"\n', "col.names"),
        ('"x" "y"\n' + "".join(f'"{k}" 1 2\n' for k in range(60)) + '"60" 2\n', "row 62 has 2 cells"),
        ("x y z\n" + "1 2 3\n" * 60 + "1 3\n", "row 62 has fewer than 3 values"),
    ],
    ids=["decimal commas", "no header", "short row", "short row without row names"],
)
def test_cells_that_could_belong_to_another_column_are_refused(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_hexadecimal_numbers_are_exact(read):
    text = """x <-
c(0x1.999999999999ap-4, -0x1.4p+1, 0x0.012688b70e62bp-1022, 0x0p+0,
NA, Inf, 0x1.5555555555555p-2)
m <-
structure(c(0x1.999999999999ap-4, 2, 0x1.3333333333333p-2,
0x1p+2), dim = c(2L, 2L))
s <- -0x1.8p+1; n <- 0x1EL; huge <- 0x1p+9999
"""
    x = [0.1, -2.5, 1e-310, 0, np.nan, np.inf, 1 / 3]
    wanted = {"x": x, "m": [[0.1, 0.3], [2, 4]], "s": -3, "n": 30, "huge": np.inf}
    np.testing.assert_equal(read(text, "d.R").values, wanted)
