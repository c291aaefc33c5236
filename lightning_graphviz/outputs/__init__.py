"""What a capture becomes for its readers: files, reports, loggers, TensorBoard and the page."""
