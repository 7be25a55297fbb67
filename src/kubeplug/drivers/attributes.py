"""What a ResourceSlice takes as a device's attribute."""

LONGEST_ATTRIBUTE = 64
"""In bytes. Longer text would cost the device its place in the slice."""


def cut_to_fit(text: str) -> str:
    """Returns as many whole characters as an attribute takes."""
    return text.encode(errors="replace")[:LONGEST_ATTRIBUTE].decode(errors="ignore")
