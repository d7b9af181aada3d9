"""The process that trains clients."""
