"""The values of `server.aggregate`. Each is a module here, which names its `Reducer` or `Aggregator` as `REDUCER`."""
