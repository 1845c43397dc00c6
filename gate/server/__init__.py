"""`gate serve`: follows GitHub, hands jobs to runners, and publishes their verdicts."""
