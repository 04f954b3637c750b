"""Runs the `expertgate` command as `python -m orchestrator`."""

from orchestrator.cli.main import main

main()
