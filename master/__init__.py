"""The process that owns the global model."""
