"""What the service keeps beside the runs. Functions take a connection, so that callers can combine them."""
