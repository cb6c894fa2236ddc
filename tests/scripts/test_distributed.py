"""`distributed`: alone without MPI, and with two ranks."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest

import hybrid as hy
from tests.scripts import ranks
from tests.shipping.test_cluster import isolated, on_linux


def test_one_process_needs_no_mpi(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with mock.patch.dict(os.environ):
        ranks.main()
    assert capsys.readouterr().out == "rank 0 of 1 agrees\n" and not hy.distributed.is_initialized()


@on_linux
@pytest.mark.slow
def test_two_ranks_follow_one_process():
    job = isolated(Path(sys.executable).with_name("mpiexec"), "-n", 2, sys.executable, "-m", ranks.__name__, seconds=90)
    assert (job.returncode, job.stdout.count("of 2 agrees")) == (0, 2), job.stderr


def test_ranks_that_mpi_did_not_start_are_an_error(monkeypatch):
    with pytest.raises(hy.DeviceError, match="mpiexec"):
        hy.distributed.init_process_group("gloo", rank=0, world_size=2)
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(hy.DeviceError, match="rank of 1"):
        hy.distributed.init_process_group()
