"""`check`: which shardings to try, how to run one, and what counts as wrong."""
