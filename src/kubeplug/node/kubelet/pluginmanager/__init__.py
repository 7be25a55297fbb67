"""The plugin manager: plugins that announce themselves with a socket in `plugins_registry`."""
