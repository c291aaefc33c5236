"""One thin adapter for each kind of training loop, and `make_dot` for users of torchviz."""
