"""Measures an ensemble on test data."""
