"""`gate run`, `gate replay` and `gate compile`."""
