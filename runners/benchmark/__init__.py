"""Timing two revisions against each other."""
