"""The API server, as one Protocol. Only `http`, `credentials` and `contexts` load the Kubernetes client."""
