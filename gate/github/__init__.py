"""All that gate asks of GitHub. `client.GitHub` is the one door, and it returns the records in `items`."""
