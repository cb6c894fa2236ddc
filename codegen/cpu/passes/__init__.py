"""The rewrites that only the CPU needs."""
