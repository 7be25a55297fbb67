"""The labels of NVIDIA's GPU Feature Discovery."""
