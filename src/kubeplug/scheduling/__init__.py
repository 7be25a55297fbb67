"""Allocates devices to claims as kube-scheduler does, for the embedded node and for `why`. No I/O."""
