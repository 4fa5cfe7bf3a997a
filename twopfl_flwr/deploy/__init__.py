"""Setting up and starting a server and its sites. Imports no PyTorch."""
