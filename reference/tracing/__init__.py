"""Tolerances from a plain NumPy or PyTorch reference, by running it again with rounding noise."""
