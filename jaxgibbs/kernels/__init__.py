"""The mathematics of the updates. Nothing here knows of models."""
