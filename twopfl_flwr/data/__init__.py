"""Reading data sets and dealing them to clients."""
