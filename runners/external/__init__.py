"""The project's own build steps and test commands."""
