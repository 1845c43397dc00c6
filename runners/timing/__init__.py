"""Timing the two sides of a comparison."""
