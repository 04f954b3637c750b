"""Measurements against peers. docs/results.md describes the data and gives the figures."""
