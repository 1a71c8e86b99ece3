"""Pictures of which device holds which block."""
