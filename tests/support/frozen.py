"""A fork server imports this last. A fork's first full collection would otherwise copy every page of the server."""

from fedloom.system.processes import freeze_objects

freeze_objects()
