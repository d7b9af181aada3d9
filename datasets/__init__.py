"""File readers and partitioners."""
