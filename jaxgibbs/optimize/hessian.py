"""The sparse Hessian of a log density in the effects.

Minus the Hessian is a sum of A' W A, where W holds the second derivatives of each row in the few inputs that it reads,
and A the slopes of those inputs. A normal row states its own A and W. For any other row the inputs get colours, so
that no row reads two of one colour, and forward differentiation along the colours gives all the W at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.exact_sums import Summed
from jaxgibbs.analysis.gaussian import NormalSystem, Quadratic, cells_by_leaf, quadratic
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.sparse_cholesky import CholeskyFactor
from jaxgibbs.analysis.terms import Term
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.linear import Part
from jaxgibbs.graph.nodes import Apply, Concat, Leaf, Node, Recurrence, Reduce, Take, dependants, ordered
from jaxgibbs.graph.rewrites import PRODUCTS
from jaxgibbs.graph.symbolic import SYMBOLIC
from jaxgibbs.library.records import Array
from jaxgibbs.optimize.effects import Effects

_MOST_ENTRIES = 40_000_000  # of one W
_TOO_WIDE = "single densities depend on too many of its cells"


@dataclass(frozen=True)
class Rows:
    """Log densities that add up. `reads` has the axes (row, cell), and is None if they are too many to list."""

    value: Callable[[Evaluator], Array]
    reads: sparse.csr_array | None

    @staticmethod
    def of_node(node: Node, leaves: Sequence[Leaf]) -> Rows:
        return Rows(lambda ev: ev(node), _reads(node, leaves))

    @staticmethod
    def of_sum(summed: Summed, leaf: Leaf) -> Rows:
        """One row for each unit of a sum over discrete unknowns."""
        total = sparse.csr_array((summed.size, leaf.size), dtype=bool)
        for term, unit in zip(summed.inside, summed.units, strict=True):
            if (reads := _reads(term.node, [leaf])) is None:
                raise Declined(_TOO_WIDE)
            row, cell = reads.nonzero()
            total = total + sparse.csr_array((np.ones(row.size, bool), (unit[row], cell)), shape=total.shape)
        return Rows(summed.log_marginals, total)

    @property
    def widest(self) -> float:
        """The most cells that one row reads."""
        return math.inf if self.reads is None else int(np.diff(self.reads.indptr).max())


def _reads(node: Node, leaves: Sequence[Leaf]) -> sparse.csr_array | None:
    count = sum(leaf.size for leaf in leaves)
    try:
        return depends.reads([node], cells_by_leaf(leaves, np.arange(count)), count)[0]
    except depends.Entangled:
        return None


def _degrees(root: Node, leaf: Leaf) -> dict[Node, float]:
    """Of each node between the two, as a polynomial in the leaf. It is infinite if the node is not seen to be one."""
    found: dict[Node, float] = {}
    for node in dependants([root], leaf.leaves):
        below, name = [found.get(child, 0) for child in node.children], node.name if isinstance(node, Apply) else ""
        adds = isinstance(node, Take | Concat) or (isinstance(node, Reduce) and node.operation == "sum")
        adds |= name in ("+", "-", "neg", "stored")
        if node is leaf:
            found[node] = 1
        elif adds or (name == "/" and not below[1]) or (name == "ifelse" and not below[0]):
            found[node] = max(below)
        else:
            found[node] = sum(below) if name in PRODUCTS else 2 * below[0] if name == "square" else math.inf
    return found


def _normal_form(term: Term, effects: Effects) -> Quadratic | None:
    """If the term is a whole normal factor whose residual is linear in the effects."""
    factor = term.factor if term.latent is None else term.factor.unfilled or term.factor
    law, count, moving = factor.law, factor.rows.size, effects.leaf.leaves
    form, is_whole = law.distribution.normal_form, term.node is effects.placed(g.spread(factor.checked, count))
    if form is None or law.distribution.mixing or factor.x is None or law.lower or law.upper or not is_whole:
        return None
    residual, precision = (effects.placed(value.flat(count)) for value in form(SYMBOLIC, factor.x, *law.parameters))
    if any(node.leaves & moving for node in (precision, *map(effects.placed, factor.validity_terms))):
        return None
    if factor.mask:
        precision = g.apply("*", precision, g.take(factor.mask, np.arange(precision.size) % count))
    try:
        return quadratic(residual, precision, count, moving)
    except Declined:
        return None


class _Curved:
    """Rows of any form, as functions of some leaves. `inputs` says what each stands for: a node linear in `leaf`."""

    def __init__(self, rows: Rows, inputs: Mapping[Leaf, Node], leaf: Leaf) -> None:
        if rows.reads is None or rows.widest**2 * rows.reads.shape[0] > _MOST_ENTRIES:
            raise Declined(_TOO_WIDE)
        colours, count = depends.colour(rows.reads), rows.reads.shape[0]
        self._rows, self._inputs, self._colours, self.width = rows, inputs, Index.of(colours), int(colours.max()) + 1
        row, cell = rows.reads.nonzero()
        slots = Part(g.concat(list(inputs.values())), cell, g.literal(1), colours[cell] * count + row)
        slopes = linear.split([slots], leaf.leaves, thorough=True)[0]
        if any(part.node is not leaf for part in slopes) or self.width**2 * count > _MOST_ENTRIES:
            raise Declined(_TOO_WIDE)
        self.weights, nothing = Leaf("curvature", self.width**2 * count), g.literal(0, self.width * count)
        self.form = Quadratic(count, nothing, self.weights, nothing, slopes)
        self.needs: list[Node | Index] = [self._colours, *inputs.values()]

    def at(self, ev: Evaluator, damping: Array | None) -> Array:
        """W. At a damping of 1 it is the diagonal of its absolute row sums, which cannot be indefinite."""
        here = jnp.concatenate([ev(node) for node in self._inputs.values()])

        def along(steps: Array) -> Array:
            moved = here + ev.take(steps, self._colours)
            return self._rows.value(ev.given(cells_by_leaf(list(self._inputs), moved)))

        weights = -jnp.moveaxis(jax.jacfwd(jax.jacfwd(along))(jnp.zeros(self.width)), 0, -1)
        if damping is not None:
            weights += damping * (jnp.eye(self.width)[..., None] * jnp.sum(jnp.abs(weights), axis=1) - weights)
        return weights.ravel()


def _through_predictors(node: Node, leaf: Leaf, direct: Rows) -> _Curved | None:
    """With the linear predictors as the inputs, if a row reads fewer of them than of the effects."""
    if direct.widest < 2 or any(isinstance(own, Recurrence) for own in dependants([node], leaf.leaves)):
        return None
    parts = linear.split([Part.whole(node, np.arange(node.size))], leaf.leaves, thorough=True)[0]
    node = linear.add_up([part for part in parts if part.node is not leaf], node.size)
    degrees, made, inputs = _degrees(node, leaf), dict[Node, Node](), dict[Leaf, Node]()
    for own in ordered([node], lambda own: own.children if degrees.get(own, 0) > 1 else ()):
        if degrees.get(own) == 1:
            made[own] = predictor = Leaf("predictor", own.size, own.range, finite=own.finite)
            inputs[predictor] = own
        elif own in degrees:
            made[own] = g.rebuild(own, [made.get(child, child) for child in own.children])
    if not inputs or (rows := Rows.of_node(made[node], list(inputs))).widest >= direct.widest:
        return None
    try:
        curved = _Curved(rows, inputs, leaf)
    except Declined:
        return None
    curved.needs.append(made[node])
    return curved


class Hessian:
    """Of some terms and sums, which are written in the effects' coordinates. Raises `Declined` if it is too dense.

    `rows` are all the parts of the log density that read the effects. It `is_constant` if they are quadratic.
    """

    def __init__(self, effects: Effects, terms: Sequence[Term], sums: Sequence[Summed]) -> None:
        leaf, forms, self._curved = effects.leaf, list[Quadratic](), list[_Curved]()
        self.rows = [Rows.of_sum(own, leaf) for own in sums]
        self._curved += [_Curved(rows, {leaf: leaf}, leaf) for rows in self.rows if rows.widest]
        self.is_constant = not self._curved
        known = [(term.node, _normal_form(term, effects)) for term in terms if leaf in term.node.leaves]
        for node, form in (*known, *((node, None) for node in effects.terms)):
            self.rows.append(rows := Rows.of_node(node, [leaf]))
            if form:
                forms.append(replace(form, offset=g.literal(0, form.offset.size)))
            elif (degree := _degrees(node, leaf)[node]) > 1:
                self._curved.append(_through_predictors(node, leaf, rows) or _Curved(rows, {leaf: leaf}, leaf))
                self.is_constant &= degree == 2
        self._ridge = Leaf("ridge", leaf.size)
        forms += [*(own.form for own in self._curved), quadratic(leaf, self._ridge, leaf.size, leaf.leaves)]
        self._system = system = NormalSystem(forms, [leaf])
        self.needs = [
            *filter(None, system.matrix),
            *system.cholesky.tables,
            *(x for c in self._curved for x in c.needs),
        ]
        self.work = sum(own.weights.size for own in self._curved) + sum(system.cholesky.sizes)

    def factor(self, ev: Evaluator, shift: Array, ridge: Array = 0.0, damping: Array | None = None) -> CholeskyFactor:
        """Of minus the Hessian, with `ridge` added to the diagonal."""
        values = {own.weights: own.at(ev, damping) for own in self._curved}
        ev = ev.given(values | {self._ridge: jnp.broadcast_to(ridge, shift.shape)})
        return CholeskyFactor(self._system.cholesky, ev, [part and ev(part) for part in self._system.matrix], shift)
