"""Grids of images."""

import torchvision

from hybrid.autograd import no_grad
from hybrid.vision.calls import taking_ours

__all__ = ["make_grid", "save_image"]

make_grid = no_grad(taking_ours(torchvision.utils.make_grid))
save_image = no_grad(taking_ours(torchvision.utils.save_image))
