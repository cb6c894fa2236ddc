"""Starts Ray with a text model, and streams from it: python -m tests.text.replica FOLDER"""

import sys

import openai
from ray import serve

import hybrid as hy
from hybrid.cluster.ray_serve import application
from tests.shipping.replicas import local_ray


def main(path):
    expected = hy.text.load(path, context=30).generate("Once")
    serve.run(application({"tiny": path}, replicas=1, context=30))
    client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
    chunks = list(client.completions.create(model="tiny", prompt="Once", max_tokens=99, temperature=0, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected and len(chunks) > 2
    print("streamed")


if __name__ == "__main__":
    with local_ray(cpus=1):
        main(sys.argv[1])
