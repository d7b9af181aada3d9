"""A fork server imports this last. A fork's first full collection would otherwise copy every page of the server."""

import gc

gc.freeze()
