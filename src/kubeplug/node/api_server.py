"""The public name of `controlplane.envtest`."""

from kubeplug.node.controlplane.envtest import Programs, find_programs, private_api_server

__all__ = ["Programs", "find_programs", "private_api_server"]
