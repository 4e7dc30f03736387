"""Rules that give each unknown its update, one to a file, and the sweep that runs the updates."""
