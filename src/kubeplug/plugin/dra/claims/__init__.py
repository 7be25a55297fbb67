"""Prepares and unprepares claims on this node. It never touches the ResourceSlices."""
