"""`gate import`: runs from files that other programs and people wrote."""
