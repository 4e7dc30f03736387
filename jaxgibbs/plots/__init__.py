"""Pictures of fits, the model's graph and the report."""

from jaxgibbs.plots.figures import boxes, correlations, density, forest, means, pair, trace

__all__ = ["boxes", "correlations", "density", "forest", "means", "pair", "trace"]
