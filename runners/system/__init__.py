"""This machine: its cards, its environment, its locks and git."""
