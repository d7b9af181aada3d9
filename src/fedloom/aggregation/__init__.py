"""How clients' updates become one: the transforms that they pass through, and the reducers that add them up."""
