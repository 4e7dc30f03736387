"""What a compiled model answers besides sampling: optima, pointwise likelihoods and predictions."""
