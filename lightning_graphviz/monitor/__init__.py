"""What the callback does in one `fit`: when to capture, where to write, and the thread that writes."""
