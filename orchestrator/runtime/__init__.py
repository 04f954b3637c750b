"""Starts a private Ray or joins a cluster, and runs work on its nodes."""
