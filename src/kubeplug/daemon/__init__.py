"""What a long-running process needs around the plugin: reloads, systemd, signals and logs."""
