"""Language model tasks."""
