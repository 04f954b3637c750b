"""The store: write-once files and a commit log. The only record of what was learned."""
