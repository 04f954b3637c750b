"""The HTTP edge of the server: routes, authentication, limits and wire formats."""
