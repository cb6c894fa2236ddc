"""Plans to WGSL: text in, text out."""
