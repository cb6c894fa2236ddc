"""Takes a published ResNet-50 from PyTorch, fine-tunes it on handwritten digits, compiles it and serves it.

    python examples/finetune.py [OUTPUT.hyb]

It needs PyTorch, transformers, and the `examples` and `serve` extras. `hybrid serve OUTPUT.hyb` needs only the last.
"""

import http.client
import json
import socket
import sys
import threading

import torch
import transformers
import uvicorn
from rich.progress import track
from sklearn.datasets import load_digits

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from hybrid.serve import create_app
from hybrid.utils.data import DataLoader, TensorDataset

SOURCE, SIDE, HELD_OUT = "microsoft/resnet-50", 32, 197
BATCH = [{0: "batch"}]
path = sys.argv[1] if len(sys.argv) > 1 else "digits.hyb"

hy.manual_seed(0)
digits = load_digits()
order = hy.randperm(len(digits.target))
images, labels = hy.tensor(digits.images).float()[order].unsqueeze(1) / 4 - 2, hy.tensor(digits.target).long()[order]
images = F.interpolate(images, SIDE, mode="bilinear").repeat(1, 3, 1, 1)
loader = DataLoader(TensorDataset(images[HELD_OUT:], labels[HELD_OUT:]), batch_size=32, shuffle=True, drop_last=True)

published = transformers.AutoModelForImageClassification.from_pretrained(SOURCE)
model = nn.GraphModule(hy.trace(published, torch.zeros(2, 3, SIDE, SIDE), dynamic=BATCH))
for name, parameter in model.named_parameters():  # the names are PyTorch's
    parameter.requires_grad_(name.startswith("resnet.encoder.stages.3.layers.2."))
model.classifier = nn.Sequential(nn.Flatten(), nn.Linear(2048, 10))
optimizer = hy.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)


@hy.jit
def step(images, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images).logits, labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


losses = [step(*batch).item() for batch in track(loader, "tuning")]
print(f"in one epoch, the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")

graph = hy.trace(lambda image: model(image).logits, images[:2], dynamic=BATCH, output_names=["logits"])
program = hy.compile(graph)
program.save(path)
guesses = program(images[:HELD_OUT]).argmax(1)
print(f"accuracy on {HELD_OUT} held-out images: {(guesses == labels[:HELD_OUT]).float().mean().item():.1%}")

listener = socket.create_server(("127.0.0.1", 0))
server = uvicorn.Server(uvicorn.Config(create_app({"digits": program}), log_level="warning", lifespan="off"))
connection = http.client.HTTPConnection(*listener.getsockname())
threading.Thread(target=server.run, args=([listener],), daemon=True).start()
image = {"name": "image", "datatype": "FP32", "shape": [1, 3, SIDE, SIDE], "data": images[0].flatten().tolist()}
connection.request("POST", "/v2/models/digits/infer", json.dumps({"inputs": [image]}))
answer = hy.tensor(json.load(connection.getresponse())["outputs"][0]["data"]).argmax().item()
server.should_exit = True
print(f"the server reads a {labels[0].item()} as a {answer}")
assert answer == guesses[0].item()
