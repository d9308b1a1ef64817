"""From dynamo's graph to AOT graphs: the backend, its decompositions and its stored traces."""
