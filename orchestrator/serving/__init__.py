"""The ensemble over HTTP, on Ray Serve."""
