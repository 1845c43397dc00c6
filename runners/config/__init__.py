"""gate.toml, and the project that it describes."""
