"""The arrays of a batch are checked for rows that the model never reads, as a single data set is."""

import numpy as np
import pytest

import jaxgibbs as jg

CODE = "model { for (i in 1:N) { y[i] ~ dnorm(a, 1) }  a ~ dnorm(0, 1) }"
FULL = np.ones((3, 4))
PADDED = np.where(np.arange(4) < [[2], [3], [4]], 1, np.nan)


@pytest.mark.parametrize(
    ("own", "batch", "expected"),
    [
        ({"N": 2}, {"y": FULL}, ["never reads y[3:4]"]),
        ({"N": 2, "y": FULL[0]}, {"y": FULL}, ["never reads y[3:4]"]),
        ({"N": 4}, {"y": PADDED}, []),
        ({"N": 4}, {"y": PADDED, "N": [2, 3, 4]}, []),
        ({"N": 4}, {"y": FULL, "N": [4, 3, 2]}, ["data set 2, line 1: the model never reads y[4]"]),
    ],
    ids=["short loop", "said once", "padded", "padded with own bounds", "own bounds"],
)
def test_unread_rows_of_a_batch(own, batch, expected, recwarn):
    jg.Model(CODE, own).sample_batch(batch, 2, 2, 1, progress=False, check_convergence=False)
    texts = [str(warning.message) for warning in recwarn if warning.category is jg.ModelWarning]
    assert len(texts) == len(expected) and all(part in text for part, text in zip(expected, texts, strict=True))


def test_optima_are_warned_of_too():
    with pytest.warns(jg.ModelWarning, match=r"never reads y\[3:4\]"):
        jg.Model(CODE, {"N": 2}).optimize_batch({"y": FULL})
