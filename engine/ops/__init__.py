"""Each op's arrays, edge cases, value distributions, benchmark shapes and known mistakes.

To add an op, write its bound in reference/ops and its `Op` here, and list that in registry.py.
"""
