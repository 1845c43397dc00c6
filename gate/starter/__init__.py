"""`gate init`: a starter gate.toml, suite and workflow that fit a project."""

# The starter's one working kernel. It is none of the project's, and its name says so wherever it shows.
PLACEHOLDER = "placeholder_not_your_kernel"
PLACEHOLDER_NOTE = "The placeholder from `gate init` is none of your kernels: declare yours in gate_suite.py."
