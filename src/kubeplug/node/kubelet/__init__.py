"""The kubelet: its device, plugin and DRA managers, its pod workers, and PodResources."""
