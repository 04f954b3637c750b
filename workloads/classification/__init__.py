"""Image classification on a frozen, pretrained backbone."""
