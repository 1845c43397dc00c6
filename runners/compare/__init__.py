"""`gate compare`: what a change broke, removed or slowed."""
