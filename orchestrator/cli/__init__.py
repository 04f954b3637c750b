"""The `expertgate` command: parse, call the API, print."""
