"""What many runs say together. Status is always derived from the runs, and never stored."""
