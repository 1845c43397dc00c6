"""Running one case on one kernel, and deciding whether the output is right."""
