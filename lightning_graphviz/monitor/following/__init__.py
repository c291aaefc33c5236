"""Following the whole run: what the glances at each step add up to, and when they call for a capture."""
