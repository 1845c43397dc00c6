"""Parsers for other programs' test and benchmark output. registry.py lists the formats."""
