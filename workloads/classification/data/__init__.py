"""Readers for image classification data: class folders, label tables and data set objects."""
