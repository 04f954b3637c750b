"""Reads files as people keep them: folders, tables and images. Any workload may use it."""
