"""Finding the commit or the driver that brought a failure or a regression."""
