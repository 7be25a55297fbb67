"""`check --deployed`: judges a plugin that already runs in a cluster, through the API server alone."""
