"""Performance verdicts: which cells there are, and what paired timings of them mean."""
