"""Records as people and CI systems read them. Nothing here decides an outcome."""
