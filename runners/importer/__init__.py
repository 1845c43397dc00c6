"""`gate import`: runs from files that other programs and people wrote. It starts in read.py."""
