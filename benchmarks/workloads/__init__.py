"""The workloads other than classification."""
