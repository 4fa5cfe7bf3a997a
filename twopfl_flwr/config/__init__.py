"""Settings: their types, and their composition from conf/. Imports no PyTorch, to answer fast."""
