"""Refuses a run whose results cannot fit in memory."""

from __future__ import annotations

import math

from jaxgibbs.backend import machine
from jaxgibbs.engine.sampler import Job
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.statistics import STATISTICS
from jaxgibbs.errors import ModelError

_SURELY_FREE = 2**26  # below this, asking the system takes longer than it is worth


def check_memory(job: Job, settings: Settings, draws: int, state_bytes: int = 0) -> None:
    """`state_bytes` are those of one chain."""
    cells: dict[str, int] = {}
    for sampler in job.samplers:
        cells |= {name: max(math.prod(shape), cells.get(name, 0)) for name, shape in sampler.shapes.items()}
    # The results of several samplers are joined one variable at a time, which is then held twice.
    twice = max(cells.values(), default=0) if job.samplers[0].datasets < job.datasets else 0
    row = (sum(cells.values()) + twice) * settings.itemsize
    size = settings.chains * (draws * row + state_bytes)
    size = size + job.datasets * len(STATISTICS) * row if settings.summary_only else size * job.datasets
    if size < _SURELY_FREE or size < (free := machine.free_memory()):
        return
    counts = f"{settings.chains:,} chains x {draws:,} draws x {sum(cells.values()):,} values"
    remedies = ["keep fewer draws (raise thin to run as long)", "run fewer chains"]
    if cells:
        largest = max(cells, key=cells.__getitem__)
        remedies.append(f"monitor less (the largest is {largest.split('/')[-1]}, with {cells[largest]:,} values)")
    if job.datasets > 1 and not settings.summary_only:
        counts = f"{job.datasets:,} data sets x {counts}"
        remedies.append("set summary_only=True")
    raise ModelError(
        f"the results need {machine.size_text(size)} of memory ({counts}), and {machine.size_text(free)} is free",
        remedy=f"To make them fit, {', '.join(remedies[:-1])} or {remedies[-1]}.",
    )
