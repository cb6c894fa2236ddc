"""Starts Ray with two replicas, and kills one: python -m tests.shipping.replicas MODEL.hyb"""

import os
import signal
import sys
import tempfile
import time
import urllib.request

import numpy as np
import ray
import tritonclient.http as triton
from ray import serve

import hybrid as hy
from hybrid.cluster.ray_serve import application


def running():
    """The process ids of the replicas."""
    application = serve.context._get_global_client().get_serve_details()["applications"]["default"]
    return {each["pid"] for each in application["deployments"]["hybrid"]["replicas"] if each["state"] == "RUNNING"}


def main(path, folder):
    program = hy.Program.load(path)
    ray.init(
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
    )
    serve.run(application({"renamed": path}, replicas=2, trust=True))
    client = triton.InferenceServerClient("127.0.0.1:8000")

    def infer(seed):
        x = np.random.default_rng(seed).standard_normal((1 + seed % 3, 6), "f")
        inputs = [triton.InferInput(program.inputs[0].name, list(x.shape), "FP32").set_data_from_numpy(x)]
        np.testing.assert_allclose(client.infer("renamed", inputs).as_numpy("output"), program(x), 1e-5)

    for seed in range(40):
        infer(seed)
    pages = [urllib.request.urlopen("http://127.0.0.1:8000/metrics").read().decode() for _ in range(30)]
    served = {line for page in pages for line in page.splitlines() if line.startswith("hybrid_requests_created")}
    assert len(served) == 2, "each replica has served some requests"
    victim, survivor = running()
    os.kill(victim, signal.SIGKILL)
    time.sleep(0.2)  # a request that reaches it as it dies is lost, as it would be behind any proxy
    for seed in range(40):
        infer(seed)
    deadline = time.monotonic() + 60
    while len(running() - {victim}) < 2:
        assert time.monotonic() < deadline, "the replica was not replaced"
        infer(0)
        time.sleep(0.2)
    assert survivor in running()
    print("served throughout")
    ray.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:  # a short path, since Ray puts sockets there
        main(sys.argv[1], folder)
