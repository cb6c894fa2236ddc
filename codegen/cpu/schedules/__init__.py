"""The loops of each kind of kernel."""
