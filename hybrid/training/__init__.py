"""`fit` and checkpoints."""
