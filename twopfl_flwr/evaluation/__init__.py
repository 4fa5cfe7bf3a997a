"""How good a model is, how sure that is, and where it should not be trusted."""
