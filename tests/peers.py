"""Helpers for running the same code on hybrid and on PyTorch."""

import numpy as np
import torch

import hybrid as hy


def array(tensor):
    return tensor.detach().cpu().numpy()


def assert_close(ours, theirs, tolerance=1e-10):
    assert array(ours).dtype == array(theirs).dtype
    assert tuple(ours.shape) == tuple(theirs.shape)
    np.testing.assert_allclose(array(ours), array(theirs), rtol=tolerance, atol=tolerance)


def flattened(results):
    if isinstance(results, tuple | list):
        return [leaf for result in results for leaf in flattened(result)]
    return [] if results is None else [results]


def copy_weights(source, target):
    """From a PyTorch module to ours. Loading is strict, so names and shapes must agree."""
    target.load_state_dict({name: array(value) for name, value in source.state_dict().items()})


def twins(make, double=True):
    """`make(lib)` for both libraries, with the same weights, none of them at its initial 0 or 1."""
    torch.manual_seed(0)
    ours, theirs = make(hy), make(torch)
    if double:
        ours, theirs = ours.double(), theirs.double()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    copy_weights(theirs, ours)
    return ours, theirs
