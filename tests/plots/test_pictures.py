"""Plots and the report, on made-up draws whose numbers are known."""

import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from matplotlib.text import Text

import jaxgibbs as jg
from jaxgibbs import plots
from jaxgibbs.plots import report
from jaxgibbs.results import tables
from jaxgibbs.results.fit import make_fit

LABELS = ["$\\bad{$", '<script>alert("x")</script>', "_it's, so"]
CODE = "model { a ~ dnorm(0, 1)  # </pre><script>\n for (j in 1:3) { u[j] ~ dnorm(a, 1) }\n y ~ dnorm(sum(u), 1) }"


def fit_of(batch=False, labels=(), **arrays):
    arrays = {f"posterior/{name}": x for name, x in arrays.items()}
    return make_fit(arrays, {"seed": 7}, batch=batch, labels=dict(labels))


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape)


def words(figure):
    figure.png(30)  # a label that is taken for a formula fails only when it is drawn
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.fixture(scope="module")
def fit():
    a = normal(2, 300)
    return fit_of(labels={("u", 0): LABELS}, a=a, u=normal(2, 300, 3) + np.multiply.outer(a, [1, -1, 0]))


@pytest.mark.parametrize("plot", [plots.trace, plots.density, plots.forest, plots.pair])
def test_labels_stay_text(fit, plot):
    assert {f"u[{label}]" for label in LABELS} <= set(words(plot(fit, "u")))


def test_a_trace_holds_each_chains_draws_and_density(fit):
    left, right = plots.trace(fit, "a").axes
    np.testing.assert_array_equal([line.get_ydata() for line in right.lines], fit["posterior"]["a"])
    assert right.lines[0].get_xdata()[0] == 1
    areas = [np.trapezoid(line.get_ydata(), line.get_xdata()) for line in left.lines]
    np.testing.assert_allclose(areas, [1, 1], atol=0.03)


def test_a_pair_plot_prints_the_correlations(fit):
    names = ["a", f"u[{LABELS[1]}]"]
    expected = np.corrcoef(fit["posterior"]["a"].values.ravel(), fit["posterior"]["u"].values[..., 1].ravel())
    np.testing.assert_allclose(plots.correlations(fit, names), expected)
    assert f"{expected[0, 1]:.2f}" in words(plots.pair(fit, names))


def test_several_fits_share_panels_even_if_one_lacks_a_variable(fit):
    fits = {"_first $x^$": fit, "second": fit_of(a=normal(2, 50) + 10)}
    figure = plots.density(fits, ["a", f"u[{LABELS[2]}]"])
    assert [len(ax.lines) for ax in figure.axes] == [2, 1]
    assert set(fits) <= set(words(figure))
    medians = [line.get_xdata()[0] for line in plots.forest(fits, "a").axes[0].lines[:2]]
    np.testing.assert_allclose(medians, [np.median(own["posterior"]["a"]) for own in fits.values()])


def test_means_of_indicators_are_probabilities():
    flags = 1.0 * (normal(2, 100, 3) > [9, 0, -1])
    figure = plots.means({"one": fit_of(z=flags), "two": fit_of(z=1 - flags, labels={("z", 0): LABELS})}, "z")
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), flags.mean(axis=(0, 1)))
    assert set(LABELS) <= set(words(figure))
    stems = plots.density(fit_of(z=flags), "z[2]").axes[0].lines[0]
    np.testing.assert_allclose(stems.get_xydata(), [[0, 1 - flags[..., 1].mean()], [1, flags[..., 1].mean()]])


@pytest.mark.parametrize("along", [1, 2])
def test_boxes_follow_the_subscripts_and_skip_the_reference(along):
    b = normal(2, 200, 3, 2) * [0, 1] + np.multiply.outer([0, 10, 20], [0, 1])
    b, labels = (b, [LABELS, ["fish", "bird"]]) if along == 1 else (b.swapaxes(2, 3), [["fish", "bird"], LABELS])
    figure = plots.boxes(fit_of(b=b), "b", labels=labels, along=along)
    (ax,) = figure.axes
    assert ax.get_title() == ("b[,bird]" if along == 1 else "b[bird,]")
    assert set(LABELS) <= set(words(figure))
    np.testing.assert_allclose([box.get_path().vertices[:4, 1].mean() for box in ax.patches], [0, 10, 20], atol=0.2)


def test_huge_fits_are_capped_and_say_so():
    huge = fit_of(x=normal(10, 20, 5000), sigma=normal(10, 20))
    shown = words(plots.trace(huge, most=2))
    assert {"x[1]", "sigma", "Showing 2 of 5,001 nodes. Showing 8 of 10 chains."} <= set(shown)
    assert any("Showing 60 of 5,000 nodes." in text for text in words(plots.boxes(huge, "x")))


def test_extreme_draws_spoil_neither_a_density_nor_a_correlation():
    x = normal(2, 200)
    assert plots.correlations(fit_of(a=x * 1e-200, b=x[::-1] * 1e200)).iloc[0, 1] == pytest.approx(0, abs=0.2)
    x[0, 0] = 1e6
    figure = plots.density(fit_of(x=x))
    assert "central 98%" in words(figure) and figure.axes[0].get_xlim()[1] < 5


def test_holes_constants_and_infinite_draws_are_left_out():
    x = normal(1, 50, 4) * [1, np.nan, 0, 1]
    x[0, 3, 3] = np.inf
    figure = plots.density(fit_of(x=x))
    assert [ax.get_title() for ax in figure.axes] == ["x[1]"]
    assert "Left out for infinite or undefined draws: x[4]." in words(figure)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: plots.trace(fit, "A"), "Did you mean a"),
        (lambda fit: plots.density({"one": fit}, "zz"), "no variable zz"),
        (lambda fit: plots.forest(fit, "u[4]"), r"no node u\[4\]"),
        (lambda fit: plots.pair(fit, most=0), "most must be"),
        (lambda fit: plots.boxes(fit, "a"), "no subscripts"),
        (lambda fit: plots.boxes(fit, "u", labels=[["one"]]), "labels must hold"),
        (lambda fit: plots.boxes(fit, "u", along=2), "along must be"),
        (lambda fit: plots.density({}), "from 1 to 8 fits"),
        (lambda fit: plots.density([fit]), "expected a fit"),
        (lambda fit: plots.trace(fit_of(a=np.ones((2, 9)))), "no node varies"),
        (lambda fit: plots.trace(fit_of(True, a=normal(2, 9, 3))), "not a batch"),
        (lambda fit: plots.forest(fit).save("forest.docx"), "not an image format"),
    ],
)
def test_a_wrong_request_gets_a_message(fit, call, message):
    with pytest.raises(jg.ModelError, match=message):
        call(fit)


def test_plots_leave_matplotlibs_settings_alone():
    code = """
import matplotlib, numpy
from jaxgibbs.results.fit import make_fit
before = dict(dict.items(matplotlib.rcParams))
from jaxgibbs import plots
fit = make_fit({"posterior/a": numpy.random.default_rng(0).normal(size=(2, 50, 2))}, {})
for plot in (plots.trace, plots.density, plots.forest, plots.pair):
    assert plot(fit)._repr_png_().startswith(b"\\x89PNG")
assert dict(dict.items(matplotlib.rcParams)) == before
from matplotlib import pyplot
assert not pyplot.get_fignums()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_file_and_escapes_what_users_wrote(fit, tmp_path):
    stuck = fit.copy(deep=True) if hasattr(fit, "children") else fit.copy()
    stuck["posterior"]["u"].values[0, :, 1] += 50
    model = jg.Model(CODE, {"y": 1}, name="<b>&.bug")
    model.report(stuck, tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
    assert {"svg", "img", "table"} <= page.tags and not {"script", "link"} & page.tags
    assert all(link.startswith(("#", "data:image/png")) for link in page.links)
    mean = tables.number(float(fit["posterior"]["a"].mean()))
    for part in (CODE, "<b>&.bug", str(model.plan()), "seed 7", f"a{mean}", f"above 1.01 for u[{LABELS[1]}]"):
        assert part in page.text


def test_the_report_survives_one_draw_and_caps_its_table(tmp_path):
    model = jg.Model(CODE, {"y": 1})
    model.report(fit_of(u=normal(1, 1, 900), a=np.full((1, 1), np.inf)), tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert f"Showing {report.MOST_ROWS} of 901 nodes." in text
    assert "infinite or undefined for a" in text and "No monitored node varies" in text
    with pytest.raises(jg.ModelError, match="another model"):
        model.report(make_fit({"posterior/a": normal(1, 5)}, {"model": "model {}"}), tmp_path / "other.html")


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.5, "0.5000"), (-0.0, "0"), (999.97, "1000"), (123456.7, "123457"), (1.23e-9, "1.230e-09"), (np.nan, "-")],
)
def test_numbers_keep_four_digits(value, text):
    assert tables.number(value) == text


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "pictures.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert {path.name for path in tmp_path.iterdir()} == {"stacks.svg", "trace.png", "report.html"}
    assert "Probability that outlier is 1" in Page(tmp_path / "report.html").text
