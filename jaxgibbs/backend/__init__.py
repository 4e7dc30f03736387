"""The target device: precision, compilation and its cache, and what differs between versions of JAX."""
