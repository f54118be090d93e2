"""One module per op: the facts of a call, its routes with their refusals, and the default order."""
