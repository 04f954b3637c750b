"""All that can be checked and timed on a GPU with neither Ray nor a network."""
