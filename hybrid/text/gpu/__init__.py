"""The decoder as one graph for the GPU, with its weights packed and its cache on the device."""
