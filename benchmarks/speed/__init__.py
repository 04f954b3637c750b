"""Speed and memory, on the store of the 14 tasks."""
