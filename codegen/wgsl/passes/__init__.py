"""The rewrites that only the GPU needs."""
