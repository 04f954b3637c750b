"""Workloads know data and models. Each plugs into the orchestrator through `workloads.base`."""
