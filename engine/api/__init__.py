"""What a suite uses to declare its kernels. `gate` exports the public names."""
