"""PyTorch's models as graphs. It imports PyTorch, so it is loaded only when a user hands over one of its objects."""
