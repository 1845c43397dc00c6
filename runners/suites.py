"""The modules of the suites that come with gate."""

BUNDLED = "gate.kernels.suite"
GGML = "gate.runners.backends.ggml.suite"  # takes the build's folder after a colon
