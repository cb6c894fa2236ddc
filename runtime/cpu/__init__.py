"""Plans as native code."""
