"""Marks the state on which no traced program depends."""


class Memo:
    """A base for objects at module level that only remember results or report progress. Fingerprints pass them over."""
