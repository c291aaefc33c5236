"""The cheap look at every step. Its figures stay on the device until the step's one wait for it."""
