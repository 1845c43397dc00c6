"""`gate runner`, which takes jobs from a server, and `gate job`, which turns a job spec into a result."""
