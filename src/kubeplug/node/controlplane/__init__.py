"""Stands in for the control plane: an API server, the scheduler and the claim controller."""
