"""A model folder: the files that a training leaves, and the network that they give."""
