"""Pictures: graph -> outline -> parts -> folding -> view -> DOT -> Graphviz in a child process -> SVG -> PNG."""
