"""Draws as the CODA text files that JAGS writes and R's `coda::read.coda` reads."""

from __future__ import annotations

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.io.atomic import atomic, folder_to_fill, unwritable
from jaxgibbs.io.text import FilePath
from jaxgibbs.results.fit import Fit, draws_of

_CHAIN_FILE = re.compile(r"CODAchain([1-9][0-9]*)\.txt")


def write_coda(fit: Fit, folder: FilePath) -> list[Path]:
    """Write CODAindex.txt and one CODAchain<k>.txt per chain, and return their paths. Holes are left out.

    Iterations are numbered from the fit's `warmup` and `thin` attributes, as JAGS would number them.
    """
    nodes: list[tuple[str, np.ndarray]] = []
    for draws in draws_of(fit):
        if draws.datasets is not None:
            raise ModelError("CODA files hold one data set, not a batch", remedy="Pass fit.sel(dataset=1).")
        values = draws.values[:, :, 0]
        nodes += [(draws.node(c), values[:, :, c]) for c in np.flatnonzero(~np.isnan(values).all(axis=(0, 1))).tolist()]
    if not nodes:
        raise ModelError("the fit has no draws to write")
    chains, length = nodes[0][1].shape
    warmup, thin = int(fit.attrs.get("warmup", 0)), int(fit.attrs.get("thin", 1))
    # One format string per node is several times faster than a call per line; %r keeps every digit.
    template = "".join(f"{warmup + thin * draw} %r\n" for draw in range(1, length + 1))
    with ExitStack() as stack:  # no file is replaced until all are written
        folder = stack.enter_context(folder_to_fill(folder))
        paths = [folder / "CODAindex.txt", *(folder / f"CODAchain{chain + 1}.txt" for chain in range(chains))]
        index, *outputs = (stack.enter_context(atomic(path)) for path in paths)
        lines = (f"{_quoted(name)} {k * length + 1} {(k + 1) * length}\n" for k, (name, _) in enumerate(nodes))
        index.write_text("".join(lines), encoding="utf-8")
        for chain, output in enumerate(outputs):
            try:
                with output.open("w", encoding="utf-8") as file:
                    for _, values in nodes:
                        text = template % tuple(values[chain].astype(np.float64).tolist())
                        file.write(text.replace("nan", "NA").replace("inf", "Inf"))
            except OSError as fault:
                raise unwritable(paths[chain + 1], fault) from None
    # The extra chains of an earlier fit would be read against the new index.
    for path in folder.iterdir():
        if (match := _CHAIN_FILE.fullmatch(path.name)) and int(match[1]) > chains:
            path.unlink()
    return paths


def _quoted(name: str) -> str:
    """R splits the index at spaces and gives quotes and # a meaning, all of which labels can hold."""
    if not re.search(r"""[\s"'#]""", name):
        return name
    return '"' + " ".join(name.replace('"', "'").split()) + '"'
