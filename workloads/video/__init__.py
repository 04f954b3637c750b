"""Video prediction: three future frames from three past ones, with an expert for each scene."""
