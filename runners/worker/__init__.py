"""The process that loads a suite and runs its kernels. Nothing here judges, and nothing here is trusted."""
