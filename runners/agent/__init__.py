"""`gate job`, which turns an order into a result, and `gate runner`, which takes orders from a server."""
