"""emcee with adaptive independence proposals."""
