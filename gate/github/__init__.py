"""Everything that gate asks of GitHub. Use `client.GitHub`, which returns the records in `models`."""
