"""Parts that methods are built from, each with its client and server halves."""
