"""What can be computed from a compiled model, short of sampling it: coordinates, starts, densities, outputs."""
