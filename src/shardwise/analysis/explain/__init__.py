"""`explain`: compiles a function, reads its HLO, and says why each collective is there."""
