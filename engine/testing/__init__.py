"""One test, from its list of cases to a pass or a small, diagnosed failure."""
