"""Models, training and pseudo-labelling, with no knowledge of Flower."""
