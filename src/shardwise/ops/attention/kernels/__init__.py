"""Attention on one device: a kernel for each platform, and the choice among them."""
