"""The R package, in `package/`, and the process that answers its calls."""
