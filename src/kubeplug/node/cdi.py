"""The public name of `runtime.cdi`."""

from kubeplug.node.runtime.cdi import CdiError, resolve_cdi

__all__ = ["CdiError", "resolve_cdi"]
