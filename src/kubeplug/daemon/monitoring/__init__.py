"""What `--listen` serves: probes and metrics."""
