"""The bundled kernels: a hardware check, and a worked example of the public API."""
