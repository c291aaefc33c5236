"""The page that explores and compares graphs, served by TensorBoard or by `lightning-graphviz view`."""
