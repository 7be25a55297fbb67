"""Runs a driver, for both APIs: its discovery, the snapshots of what it finds, and the calls of its hooks."""
