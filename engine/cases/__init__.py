"""Generating, shrinking and saving test cases."""
