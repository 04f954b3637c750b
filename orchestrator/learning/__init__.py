"""Learning one more task."""
