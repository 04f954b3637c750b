"""From 14 tasks to 10,000, and from 2,000 images to 20,000."""
