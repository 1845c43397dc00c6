"""`gate compare`: what a change broke, fixed, slowed and sped up."""
