"""Finds the labelled samples in class folders, whatever kind of file they are."""
