"""Each op's arrays, edge cases, value distributions and benchmark shapes.

Each op's arrays, edge cases and value profiles, tied to its reference.
"""
