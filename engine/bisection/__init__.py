"""Finding the commit or the driver behind a failure. Nothing here runs a test or reads a repository."""
