"""The Consciousness Prior (Bengio, 2017) on named variables, an expert for each regime."""
