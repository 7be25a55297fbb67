"""Stands in for the container runtime: it resolves CDI names, and remembers containers."""
