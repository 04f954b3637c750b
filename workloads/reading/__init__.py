"""File, table and image readers that all workloads share."""
