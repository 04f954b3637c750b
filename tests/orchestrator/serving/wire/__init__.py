"""What callers see of one running server. A package, so that its tests share that server."""
