"""What can be proved about a model, shared by sampling, optimisation and model comparison."""
