"""Runs a sampler's chains: chunks, threads, devices, checkpoints. Knows no BUGS."""

from jaxgibbs.backend.machine import cores

__all__ = ["cores"]
