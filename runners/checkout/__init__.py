"""Commits in temporary worktrees, built and ready to test."""
