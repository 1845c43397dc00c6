"""Each built-in op's float64 answer, and the error that a correct kernel may have."""
