"""Each factor's mesh axes, and the reshard steps with their bytes. Nothing here traces."""
