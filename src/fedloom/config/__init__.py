"""The job file: its keys, how it is read, and the classes that it names. Imports no torch."""
