"""From a graph to a plan: which kernels run, in which order, on which buffers."""
