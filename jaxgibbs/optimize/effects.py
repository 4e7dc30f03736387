"""The continuous unknowns that are integrated out, called effects, as one unconstrained vector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.masking import as_node
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Constant, Leaf, Node
from jaxgibbs.numerics.special import LOG_ROOT_2PI
from jaxgibbs.optimize import idle


class Effects:
    """`placed` writes a node in terms of the coordinates, `leaf`. `used` has the cells that each data set needs.

    `terms` are what the change of variables adds to the log density. A coordinate that a data set does not need is
    standard normal there, so that it integrates to 1.
    """

    def __init__(self, latents: Sequence[Latent], used: Mapping[Leaf, np.ndarray]) -> None:
        self.latents, coordinates = list(latents), Coordinates(latents)
        self.leaf, self.values, self.inverse = coordinates.leaf, coordinates.values, coordinates.inverse
        self.placed, spare = g.Substitution(self.values), idle.unused(coordinates, used)
        self.terms: list[Node] = []
        for latent, own in coordinates.transforms.items():
            if own.log_jacobian.leaves:
                slope = g.apply("+", own.log_jacobian, _log_widths(latent, own.logarithmic))
                absent = idle.lacking(slope, {self.leaf: ~spare})
                self.terms.append(g.apply("*", as_node(~absent), slope) if absent.any() else slope)
        if spare.any():
            normal = g.apply("-", g.apply("*", -0.5, g.apply("square", self.leaf)), LOG_ROOT_2PI)
            self.terms.append(g.apply("*", as_node(spare), normal))

    @property
    def scales(self) -> frozenset[Leaf]:
        """The unknowns that set the spread of the effects' priors."""
        laws = (latent.prior.law for latent in self.latents)
        return frozenset().union(*(node.leaves for law in laws for value in law.parameters[1:] for node in value.nodes))


def _log_widths(latent: Latent, logarithmic: np.ndarray | bool) -> Node:
    """The constant that the log Jacobian of a logit leaves out."""
    if not latent.support.elementwise or latent.lower.leaves or latent.upper.leaves:
        return g.literal(0)
    widths = np.atleast_2d(g.value_of(g.apply("-", latent.upper, latent.lower)))
    logs = np.log(np.where(np.isfinite(widths) & logarithmic, widths, 1.0))
    return Constant(logs if len(logs) > 1 else logs[0])
