"""Names that `estimate` and `comparison` still import from here. They live in `analysis.latents`."""

from jaxgibbs.analysis.latents import Declined, by_variable, leaves_of

__all__ = ["Declined", "by_variable", "leaves_of"]
