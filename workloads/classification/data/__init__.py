"""Reads images and labels from the places where users keep them."""
