"""Federated image classification for sites with all, some or none of their images labelled."""
