"""The three routes by which an op reaches XLA, and the choice between them."""
