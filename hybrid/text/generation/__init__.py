"""From logits to text: the engine that shares steps, its jobs, and sampling."""
