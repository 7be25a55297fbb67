"""What the commands share: their options, and their output for people."""
