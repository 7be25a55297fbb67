"""A whole cluster's devices as the API server shows them, whoever's plugin serves them. Only `reading` asks it."""
