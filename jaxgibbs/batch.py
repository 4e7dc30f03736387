"""One model over many data sets."""

from __future__ import annotations

import dataclasses
from typing import Any

from jaxgibbs.compiled import Compiled
from jaxgibbs.errors import ModelError
from jaxgibbs.io.data import read_data


def compile_batch(compiled: Compiled, data: Any) -> tuple[Compiled, dict[int, ModelError]]:
    given = read_data(data)
    merged = dataclasses.replace(compiled.data, values={**compiled.data.values, **given.values})
    return Compiled(compiled.program, merged, compiled.library, compiled.plain, tuple(given.values)), {}
