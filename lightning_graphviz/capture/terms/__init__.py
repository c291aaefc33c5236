"""A loss as its author wrote it: `recon + 0.1 * kl`. `finder.py` puts the pieces together."""
