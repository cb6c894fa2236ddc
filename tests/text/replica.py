"""Starts Ray with a text model, and streams from it: python -m tests.text.replica FOLDER"""

import sys
import tempfile

import openai
import ray
from ray import serve

import hybrid as hy
from hybrid.cluster.ray_serve import application


def main(path, folder):
    expected = hy.text.load(path, context=30).generate("Once")
    ray.init(
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
    )
    serve.run(application({"tiny": path}, replicas=1, context=30))
    client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
    chunks = list(client.completions.create(model="tiny", prompt="Once", max_tokens=99, temperature=0, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected and len(chunks) > 2
    print("streamed")
    ray.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:  # a short path, since Ray puts sockets there
        main(sys.argv[1], folder)
