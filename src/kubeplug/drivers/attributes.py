"""What a ResourceSlice takes as a device's attribute."""

LONGEST_ATTRIBUTE = 64
"""In bytes. Longer text would cost the device its place in the slice."""
