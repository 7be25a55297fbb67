"""The API server's limits that both sides keep to."""

import json

LONGEST_DRIVER_NAME = 63
MOST_PARAMETER_BYTES = 10 * 1024
"""Of opaque parameters, by `json_size`."""
MOST_SELECTOR_BYTES = 10 * 1024
MOST_HEALTH_MESSAGE_BYTES = 1024


def json_size(data: object) -> int:
    """Returns its bytes as JSON with no spaces."""
    return len(json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode(errors="replace"))
