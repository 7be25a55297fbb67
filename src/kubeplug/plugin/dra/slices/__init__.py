"""Publishes a driver's pool as ResourceSlices. It never touches a claim."""
