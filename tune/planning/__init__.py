"""Everything that is checked before Ray starts: the search file, the space and the resources."""
