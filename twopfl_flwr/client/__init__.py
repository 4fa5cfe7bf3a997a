"""The client side of the federation."""
