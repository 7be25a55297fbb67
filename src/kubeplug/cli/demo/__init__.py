"""`kubeplug demo`."""

from kubeplug.cli.demo.command import demo

__all__ = ["demo"]
