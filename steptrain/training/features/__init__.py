"""Computing the frozen start of a model once, and training the rest on its outputs: the features."""
