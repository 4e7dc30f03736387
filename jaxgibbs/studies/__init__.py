"""Simulation studies: data sets drawn from the model, fitted as one batch, and held against the truth."""
