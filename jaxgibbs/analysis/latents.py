"""Helpers for lists of unknowns, and the answer of an analysis that does not apply."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf, Node


class Declined(Exception):
    """Why a method does not apply, in words for the user. A rule also names the `latents` that it passes by."""

    def __init__(self, reason: object, latents: Iterable[Latent] = ()) -> None:
        super().__init__(str(reason))
        self.latents = tuple(latents)


def leaves_of(latents: Iterable[Latent]) -> frozenset[Leaf]:
    return frozenset(latent.leaf for latent in latents)


def by_variable(latents: Iterable[Latent]) -> list[list[Latent]]:
    groups: dict[str, list[Latent]] = {}
    for latent in latents:
        groups.setdefault(latent.name, []).append(latent)
    return list(groups.values())


def cell_numbers(latents: Sequence[Latent]) -> dict[Leaf, np.ndarray]:
    """Numbers the cells of some latents consecutively."""
    ends = np.cumsum([0] + [latent.leaf.size for latent in latents])
    return {latent.leaf: np.arange(ends[k], ends[k + 1]) for k, latent in enumerate(latents)}


def bounds_of(latents: Sequence[Latent]) -> tuple[Node, Node]:
    return g.concat([latent.lower for latent in latents]), g.concat([latent.upper for latent in latents])


def where(factor: Factor) -> str:
    return (
        f"{factor.statement.array.name} ~ {factor.law.distribution.name} (line {factor.statement.relation.span.line})"
    )
