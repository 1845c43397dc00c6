"""`gate init`: a starter gate.toml, suite and workflow that fit a project."""
