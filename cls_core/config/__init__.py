"""The run config: its schema, its files and overrides, and its migrations."""
