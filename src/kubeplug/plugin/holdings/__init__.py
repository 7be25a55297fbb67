"""Knows which pods hold which hardware, under either API, and so what may be offered to others."""
