"""Random streams, variates, special functions and small factorisations. Nothing here knows of models."""
