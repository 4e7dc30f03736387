"""Finds the cells that a flag leaves without data when it is 0, such as the group size of an augmented animal."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.latents import Declined, leaves_of
from jaxgibbs.analysis.nested_sums import at_value
from jaxgibbs.analysis.paths import reads
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Node


def in_use(model: ModelView, latent: Latent, flags: list[Latent]) -> Node:
    """For each cell, the one flag without which only its own prior reads it. Raises `Declined` if there is none."""
    prior, leaves = latent.prior, leaves_of(flags)
    terms = [term for term in model.terms([latent]) if term not in prior.terms]
    if latent.shape or latent.active is not None or prior.leaves & leaves:
        raise Declined("its cells do not follow a fixed prior")
    if any(latent.leaf in node.leaves for value in prior.law.values for node in value.nodes):
        raise Declined("its cells depend on each other")
    rows = [np.flatnonzero(np.diff(own.indptr)) for own in reads(terms, [latent])]
    terms = [g.take(term, own) for term, own in zip(terms, rows, strict=True) if own.size]
    if not terms or any(latent.leaf in term.leaves for term in at_value(terms, leaves, 0)):
        raise Declined("its cells matter whatever the flags")
    cells, flagged = (sparse.vstack(reads(terms, own), format="csr") for own in ([latent], flags))
    owners = sparse.csr_array(cells.T @ flagged)
    if (np.diff(owners.indptr) != 1).any():
        raise Declined("a cell of it does not hang on one flag")
    return g.take(g.concat([flag.leaf for flag in flags]), owners.indices)
