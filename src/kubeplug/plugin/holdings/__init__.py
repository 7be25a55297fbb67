"""Knows which pods hold which devices, under either API."""
