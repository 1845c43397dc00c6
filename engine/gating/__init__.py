"""Whether a commit's required check passes."""
