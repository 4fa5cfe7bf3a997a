"""Adapts a site's images and features to the look of the federation's labelled images."""
