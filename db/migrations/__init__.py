"""Alembic migrations. gate applies them when it opens a database."""
