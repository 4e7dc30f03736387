"""The intermediate form: a graph of flat arrays, with its algebra, its analyses and its evaluation. Knows no BUGS."""

from jaxgibbs.graph import algebra, prefixes, recursion, rewrites, ties

algebra.rules = algebra.Rules(
    rewrites.simplify,
    rewrites.simplify_sum,
    prefixes.shortcut,
    recursion.reordered_once,
    ties.only_chooses,
    ties.operands,
    ties.SHOW_TIES,
)
