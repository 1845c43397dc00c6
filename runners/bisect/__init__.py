"""`gate bisect`: building and probing commits and drivers."""
