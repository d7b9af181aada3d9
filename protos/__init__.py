"""The control protocol and its generated code."""
