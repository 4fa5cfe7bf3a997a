"""`twopfl check-gpu`: checks and times the CUDA path, with no download and no data."""
