"""Running the probes of a bisection."""
