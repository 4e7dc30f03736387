"""Decides which continuous unknowns a likelihood integrates out, and refuses those for which no method is sound."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxgibbs.analysis.latents import leaves_of, where
from jaxgibbs.analysis.terms import Term
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.errors import ModelError, closest
from jaxgibbs.graph import depends
from jaxgibbs.graph.nodes import Apply, dependants
from jaxgibbs.library.supports import SIMPLEX

Names = str | Iterable[str] | None
Place = tuple[str, int]  # a variable, and the number of one of its statements

MOST_POINTS = 255


@dataclass(frozen=True)
class Request:
    """What the user asked for: variables to integrate out and to estimate, and the points of a quadrature."""

    kind: str
    latent: tuple[str, ...] = ()
    estimated: tuple[str, ...] = ()
    quadrature: int | None = None

    @staticmethod
    def checked(kind: str, latent: Names, estimated: Names, quadrature: int | None) -> Request:
        if not isinstance(kind, str) or kind.lower() not in ("map", "mle", "marginal"):
            remedy = 'Use "map" for the posterior mode, "mle" for the maximum of the likelihood, or "marginal" for that'
            raise ModelError(
                f"unknown kind of estimate {kind!r}", None, remedy + " with random effects integrated out."
            )
        hidden, kept = ((own,) if isinstance(own, str) else tuple(map(str, own or ())) for own in (latent, estimated))
        if kind.lower() == "map" and (hidden or kept or quadrature is not None):
            problem = "latent, estimated and quadrature do not apply to the posterior mode"
            raise ModelError(problem, None, 'Use them with "marginal" or "mle".')
        if both := [name for name in hidden if name in kept]:
            raise ModelError(f"{both[0]} is in both latent and estimated", None, "Name it in one of them.")
        whole = isinstance(quadrature, numbers.Integral) and not isinstance(quadrature, bool)
        if quadrature is not None and not (whole and 1 <= quadrature <= MOST_POINTS):
            problem = f"quadrature must be a whole number from 1 to {MOST_POINTS}, but is {quadrature!r}"
            raise ModelError(problem, None, "Leave it out to have it chosen, or give 1 for the Laplace approximation.")
        return Request(kind.lower(), hidden, kept, quadrature and int(quadrature))


def place_of(statement: Statement) -> Place:
    """It is the same after some nodes have been fixed."""
    return statement.array.name, statement.array.statements.index(statement)


def integrated(whole: FactorGraph, request: Request) -> frozenset[Place]:
    """The statements whose continuous unknowns are integrated out. `whole` is the model with no node fixed."""
    names = list(dict.fromkeys(statement.array.name for statement in whole.relations.leaves))
    for option, name in (*(("latent", n) for n in request.latent), *(("estimated", n) for n in request.estimated)):
        if name not in names:
            near = closest(name.partition("[")[0], names)
            remedy = f"Did you mean {near}?" if near else f"The nodes with a distribution are {', '.join(names)}."
            raise ModelError(f"{option} names {name}, which is not a variable with a distribution", None, remedy)
    found = set()
    for latent in whole.latents:
        if latent.name in request.estimated:
            if latent.discrete:
                problem = f"cannot estimate {latent.label}, which is discrete and so is summed out"
                raise ModelError(problem, latent.statement.relation.span, "Compare its values with fixed=.")
        elif request.kind != "map" and not latent.discrete:
            is_effect = request.kind == "marginal" and _has_unknown_parent(latent)
            if is_effect or latent.name in request.latent or _is_missing_data(latent):
                found.add(place_of(latent.statement))
    return frozenset(found)


def _has_unknown_parent(latent: Latent) -> bool:
    """A bound in `T(,)` does not count: ordered cut points are parameters."""
    return any(node.leaves for value in latent.prior.law.parameters for node in value.nodes)


def _is_missing_data(latent: Latent) -> bool:
    """Whether other cells of its statement are data. Zeros alone are a corner constraint on coefficients."""
    data = latent.statement.array.data
    return data is not None and bool(np.nan_to_num(data[..., latent.statement.cells]).any())


def refusal(latents: Sequence[Latent], reason: object, remedy: str = "") -> ModelError:
    labels = ", ".join(dict.fromkeys(latent.label for latent in latents))
    remedy += f' Use sample(), or maximise over it with estimated=["{latents[0].name}"].'
    return ModelError(f"cannot integrate out {labels}: {reason}", latents[0].statement.relation.span, remedy.strip())


def refuse_rough(effects: Sequence[Latent], terms: Sequence[Term]) -> None:
    """Both quadrature and the Laplace approximation need a density that is smooth around a mode."""
    for latent in effects:
        if latent.tied:
            raise refusal([latent], "an observed sum ties it to other nodes")
        if not (latent.support.elementwise or latent.support == SIMPLEX):
            raise refusal([latent], f"the values of {latent.prior.law.distribution.name} are constrained jointly")
    moving = leaves_of(effects)
    for term in terms:
        density, read = term.factor.density, term.node.leaves & moving
        corners = (node for node in dependants([density], read) if isinstance(node, Apply) and node.name == "abs")
        faults = {
            "the density of {} jumps with it": depends.jumps([density], read),
            "the density of {} has a corner in it": frozenset().union(*(node.leaves for node in corners)),
            "it meets an edge of the support of {}": term.factor.edges,
        }
        for reason, leaves in faults.items():
            if blamed := [latent for latent in effects if latent.leaf in leaves & read]:
                raise refusal(blamed, reason.format(where(term.factor)))
