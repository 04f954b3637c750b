"""Every feature through every interface, each time beside its floor."""
