"""The weighted mean."""

from fedloom.aggregation.reducer import Reducer

REDUCER = Reducer
