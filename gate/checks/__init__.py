"""The required check of a commit. GitHub Actions and the server both get their verdicts here."""
