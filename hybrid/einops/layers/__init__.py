"""The layers of einops, under the path by which scripts import them."""
