"""Starts Ray with two replicas, and kills one: python -m tests.shipping.replicas MODEL.hyb"""

import os
import signal
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import ray
import tritonclient.http as triton
from ray import serve

import hybrid as hy
from hybrid.cluster.ray_serve import application
from tests.shipping.waiting import eventually


def running():
    """The process ids of the replicas."""
    application = serve.context._get_global_client().get_serve_details()["applications"]["default"]
    return {each["pid"] for each in application["deployments"]["hybrid"]["replicas"] if each["state"] == "RUNNING"}


@contextmanager
def local_ray(cpus):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a short path, for Ray's sockets
        settings = {"include_dashboard": False, "object_store_memory": 80 << 20, "_node_ip_address": "127.0.0.1"}
        with ray.init(num_cpus=cpus, _temp_dir=folder, **settings):
            yield


def is_dead(pid):
    """A process that has ended, and that nobody has waited for, has an empty command line."""
    try:
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return True


def main(path):
    program = hy.Program.load(path)
    serve.run(application({"renamed": path}, replicas=2, trust=True))
    client = triton.InferenceServerClient("127.0.0.1:8000")

    def infer(seed):
        x = np.random.default_rng(seed).standard_normal((1 + seed % 3, 6), "f")
        inputs = [triton.InferInput(program.inputs[0].name, list(x.shape), "FP32").set_data_from_numpy(x)]
        np.testing.assert_allclose(client.infer("renamed", inputs).as_numpy("output"), program(x), 1e-5)

    served = set()

    def both_have_served():
        infer(len(served))
        page = urllib.request.urlopen("http://127.0.0.1:8000/metrics").read().decode()
        served.update(line for line in page.splitlines() if line.startswith("hybrid_requests_created"))
        return len(served) == 2

    def is_replaced():
        infer(0)
        time.sleep(0.2)
        return len(running() - {victim}) == 2

    eventually(both_have_served)
    victim, survivor = running()
    os.kill(victim, signal.SIGKILL)
    eventually(lambda: is_dead(victim))
    time.sleep(0.2)  # a request that reaches it as it dies is lost, as it would be behind any proxy
    for seed in range(40):
        infer(seed)
    eventually(is_replaced)
    assert survivor in running()
    print("served throughout")


if __name__ == "__main__":
    with local_ray(cpus=2):
        main(sys.argv[1])
