"""Text classification, on a pretrained sentence encoder."""
