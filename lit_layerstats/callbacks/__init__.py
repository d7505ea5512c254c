"""Thin Lightning adapters over the plain PyTorch core."""
