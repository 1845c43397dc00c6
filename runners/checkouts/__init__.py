"""Commits checked out and built beside the working tree, which stays untouched."""
