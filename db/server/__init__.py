"""The server's tables and queries. Functions take a connection, so several can share one transaction."""
