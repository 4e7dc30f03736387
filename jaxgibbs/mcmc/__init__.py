"""Markov transitions and their adaptation. Nothing here knows of models."""
