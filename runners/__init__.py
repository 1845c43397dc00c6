"""Running kernels: backends, the worker processes that hold them, and the supervisor that drives those."""
