"""The control channel and the data links."""
