"""Numbers as text, against Python's own reading of it."""

import numpy as np

from jaxgibbs.io.decimals import joined, real_numbers, whole_numbers, word


def texts(column):
    return joined(column, word(" ")).decode().split()


def test_plain_and_special_numbers_are_written_as_r_reads_them():
    wanted = "0 1 -12.5 0.1 0.01 9.999e-3 10000 10001.0001 1e+15 -1e-100 1.7e+308 NA Inf -Inf".split()  # noqa: SIM905
    assert texts(real_numbers(np.array([float(text.replace("NA", "nan")) for text in wanted]))) == wanted


def test_numbers_of_every_size_keep_15_digits():
    rng = np.random.default_rng(1)
    powers = 10.0 ** np.arange(-322, 308)
    x = np.concatenate([rng.normal(size=(20, powers.size)) * powers, [powers, np.nextafter(powers, 0)]])
    np.testing.assert_allclose(np.array(texts(real_numbers(x)), float), x.ravel(), rtol=6e-15)


def test_whole_numbers_keep_their_inner_zeros():
    n = np.array([0, 7, 9999, 10_000, 100_000_001, 10**15])
    assert texts(whole_numbers(n)) == [str(k) for k in n]
