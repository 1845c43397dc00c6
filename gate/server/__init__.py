"""`gate serve`: hears from GitHub, hands jobs to runners, and publishes what they find."""
