"""The notation, `Rule`, and its binding to shapes. Nothing here traces."""
