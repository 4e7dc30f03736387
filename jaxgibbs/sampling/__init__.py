"""Runs of the sampler: from a compiled model to a fit, and from a fit to a longer one."""
