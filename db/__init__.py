"""Runs in a database, by card, driver and commit."""
