"""Draws from the prior predictive and the posterior predictive, at the fitted data or at new data."""
