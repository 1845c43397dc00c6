"""From paired timings to slower, faster or same."""
