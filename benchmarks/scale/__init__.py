"""From 14 tasks to 10,000."""
