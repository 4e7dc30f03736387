import numpy as np
import pytest

from jaxgibbs.errors import ModelError
from jaxgibbs.io import fits
from jaxgibbs.io.atomic import atomic, check_writable
from jaxgibbs.io.coda import write_coda
from jaxgibbs.io.text import read_text
from jaxgibbs.results.fit import as_tree, make_fit
from jaxgibbs.results.summary import summary

ATTRS = {"model": "model { # caf\u00e9\n}", "seed": 2**62 + 1, "warmup": 10, "thin": 2, "seconds": 0.5, "note": ""}


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(2, 5, 3))
    u[..., 1] = np.nan
    arrays = {
        "posterior/u": u,
        "posterior/tau.c": rng.normal(size=(2, 5)),
        "posterior/draw": rng.normal(size=(2, 5)).astype(np.float32),
        "sample_stats/diverging": rng.random((2, 5)) < 0.5,
    }
    constants = {"observed_data/y": np.array([1.0, np.nan]), "constant_data/N": np.array(2.0)}
    return make_fit(arrays, ATTRS, labels={("u", 0): ["Lake George", "b", "Rh\u00f4ne"]}, constants=constants)


def test_text_survives_other_encodings_in_comments(tmp_path):
    (tmp_path / "m.bug").write_bytes(b"\xef\xbb\xbf# caf\xe9\r\nmodel {}")
    assert read_text(tmp_path / "m.bug", 100) == "# caf\ufffd\nmodel {}"
    for path, limit, words in [("m.bug", 5, "limit"), ("none", 100, "no such file"), (".", 10**6, "cannot read")]:
        with pytest.raises(ModelError, match=words):
            read_text(tmp_path / path, limit)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.txt"
    with atomic(path) as temporary:
        temporary.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as temporary:
        temporary.write_text("new")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_unwritable_paths_are_refused_beforehand(tmp_path):
    check_writable(tmp_path / "fit.nc")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ModelError, match="does not exist"):
        check_writable(tmp_path / "absent" / "fit.nc")
    with pytest.raises(ModelError, match="is a folder"):
        check_writable(tmp_path)


def test_a_saved_fit_comes_back_whole(fit, tmp_path):
    fits.save(fit, tmp_path / "fit.nc")
    loaded = fits.load(tmp_path / "fit.nc")
    assert type(loaded) is type(fit) and as_tree(loaded).identical(as_tree(fit))
    assert loaded.attrs == ATTRS and type(loaded.attrs["seed"]) is int
    assert loaded["sample_stats"]["diverging"].dtype == bool
    fits.save(loaded, tmp_path / "fit.nc")
    assert summary(fits.load(tmp_path / "fit.nc")).equals(summary(fit))


def test_arviz_opens_a_saved_fit(fit, tmp_path):
    import arviz

    fits.save(fit, tmp_path / "fit.nc")
    opened = arviz.from_netcdf(str(tmp_path / "fit.nc"))
    np.testing.assert_array_equal(opened["posterior"]["u"], fit["posterior"]["u"])


def test_newer_damaged_and_missing_fits_are_refused(fit, tmp_path, monkeypatch):
    path = tmp_path / "fit.nc"
    with pytest.raises(ModelError, match="no such file"):
        fits.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(fits, "FORMAT_VERSION", 99)
        fits.save(fit, path)
    with pytest.raises(ModelError, match="version 99"):
        fits.load(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ModelError, match="damaged"):
        fits.load(path)


def test_coda_files(fit, tmp_path):
    (tmp_path / "CODAchain3.txt").write_text("from an earlier fit")
    index, _, second = paths = write_coda(fit, tmp_path)
    assert set(tmp_path.iterdir()) == set(paths)
    assert index.read_text("utf-8") == '"u[Lake George]" 1 5\nu[Rh\u00f4ne] 6 10\ntau.c 11 15\ndraw 16 20\n'
    rows = np.loadtxt(second)[10:15]
    assert rows[:, 0].tolist() == [12, 14, 16, 18, 20]
    assert rows[:, 1].tolist() == fit["posterior"]["tau.c"].values[1].tolist()


def test_coda_takes_one_data_set_of_a_batch(tmp_path):
    batch = make_fit({"posterior/a": np.ones((1, 4, 2))}, {}, batch=True)
    with pytest.raises(ModelError, match="not a batch"):
        write_coda(batch, tmp_path)
    assert write_coda(batch.sel(dataset=1), tmp_path / "new")[0].read_text() == "a 1 4\n"
