"""Keeps the inputs that an ensemble does not know, and groups them for a person to name."""
