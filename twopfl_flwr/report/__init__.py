"""Pages, figures and tables, from the files in runs' folders. Imports no PyTorch."""
