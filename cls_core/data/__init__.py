"""From files to splits: formats, then columns and labels, then train, dev and test."""
