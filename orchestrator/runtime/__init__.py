"""Starts a private local Ray, or joins a cluster."""
