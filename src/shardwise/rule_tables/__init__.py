"""Rule tables: partitioning the custom calls and composites in code that stays as it is."""
