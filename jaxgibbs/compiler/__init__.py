"""Syntax tree and data to a graph of array statements, on the host."""
