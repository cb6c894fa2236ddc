"""Waiting for what another thread or process does."""

import time

PATIENCE = 60  # seconds, which only a test that fails uses up


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
