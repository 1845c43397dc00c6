"""Readers of other programs' test and benchmark output."""
