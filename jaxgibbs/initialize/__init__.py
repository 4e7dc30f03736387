"""Starting values that are valid, moderate and dispersed, found on the host."""
