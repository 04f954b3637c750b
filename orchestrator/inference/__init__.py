"""The one prediction path, which the Python API, Ray Data and the server all call."""
