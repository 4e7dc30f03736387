"""BUGS and JAGS models, compiled to JAX."""
