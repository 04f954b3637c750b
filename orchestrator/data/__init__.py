"""Names users' data, brings it onto the local disk, and manages scratch space."""
