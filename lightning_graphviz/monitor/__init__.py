"""One run, under any loop: when to capture, what a failure costs, and the thread that writes."""
