"""The values of `server.aggregate`. Each is a module here, which names its class as `REDUCER`."""
