"""A model with its data and all that follows from the two, which every call builds on."""
