"""Predicts three frames of video from three, with an expert for each kind of scene."""
