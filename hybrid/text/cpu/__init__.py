"""The decoder as one compiled program for the CPU, with its weights in panels and its cache in pages."""
