"""Independently Controllable Factors (Bengio et al., 2017), an expert for each environment."""
