"""Text tasks: accuracy, out-of-scope queries and speed."""
