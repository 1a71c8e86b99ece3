"""Ways to name a sharding."""
