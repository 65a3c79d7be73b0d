"""Give each node its types, and make from them the graph that a back end takes."""
