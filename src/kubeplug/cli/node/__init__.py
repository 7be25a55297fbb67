"""`kubeplug node`."""

from kubeplug.cli.node.command import node

__all__ = ["node"]
