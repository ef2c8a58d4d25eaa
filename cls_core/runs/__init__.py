"""One training outside a search, from a config to a model folder."""
