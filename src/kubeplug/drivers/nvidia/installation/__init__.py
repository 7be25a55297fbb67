"""What of NVIDIA's the host has, and where: GPUs, libraries, nodes and programs."""
