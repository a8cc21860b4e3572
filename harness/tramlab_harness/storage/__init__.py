"""The result directory: its schema, its files and their migrations."""
