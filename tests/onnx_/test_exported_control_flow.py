"""Loops, branches and masks as PyTorch's two exporters write them."""

import numpy as np
import onnx
import pytest
import torch

from tests.onnx_.support import agree, onnx_runtime

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Decoder(torch.nn.Module):
    """Greedy decoding, with a growing sequence and an early end."""

    def __init__(self):
        super().__init__()
        self.table, self.cell, self.head = torch.nn.Embedding(9, 6), torch.nn.Linear(6, 6), torch.nn.Linear(6, 9)

    def forward(self, x):
        state, tokens = x.mean(0), torch.zeros(1, dtype=torch.int64)
        while tokens.size(0) < 20 and bool(tokens.sum() < 40):
            state = torch.tanh(self.cell(state) + self.table(tokens[-1]))
            tokens = torch.cat([tokens, self.head(state).argmax(0, keepdim=True)])
        return tokens, state


class Listing(torch.nn.Module):
    def forward(self, x):
        rows, total = [], torch.zeros(6)
        for step in range(x.size(0)):
            total = total + x[step] if bool(x[step].sum() > 0) else total * 0.5
            rows.append(total)
        return torch.stack(rows)


class Detections(torch.nn.Module):
    """Post-processing without suppression: the best few candidates, a threshold, and an assignment through a mask."""

    def forward(self, x):
        boxes, scores = x[:, :4], x[:, 4:].sigmoid()
        best, labels = scores.max(1)
        keep = best > 0.6
        boxes, best, labels = boxes[keep], best[keep], labels[keep]
        order = best.argsort(descending=True)[:5]
        marked = x.clone()
        marked[keep] = x[keep] * 2
        return torch.cat([boxes, best[:, None]], 1)[order], labels[order], marked, x[x > 1]


class Suppression(torch.autograd.Function):
    @staticmethod
    def forward(context, boxes, scores):
        return torch.zeros(2, 3, dtype=torch.int64)  # only the shape counts in an export

    @staticmethod
    def symbolic(graph, boxes, scores):
        settings = (graph.op("Constant", value_t=torch.tensor([value])) for value in (20, 0.4, 0.5))
        return graph.op("NonMaxSuppression", boxes, scores, *settings, center_point_box_i=1)


class Detector(torch.nn.Module):
    """One stage on a grid of cells, with its suppression inside the model."""

    def __init__(self):
        super().__init__()
        conv = torch.nn.Conv2d
        self.net = torch.nn.Sequential(conv(3, 16, 3, 2, 1), torch.nn.SiLU(), conv(16, 7, 3, 2, 1))

    def forward(self, image):
        cells = (self.net(image) * 8).sigmoid()
        rows, columns = torch.meshgrid(torch.arange(cells.size(2)), torch.arange(cells.size(3)), indexing="ij")
        boxes = (
            torch.cat([cells[:, :2] + torch.stack([columns, rows]), cells[:, 2:4] * 9], 1).flatten(2).permute(0, 2, 1)
        )
        scores = cells[:, 4:].flatten(2)
        images, labels, places = Suppression.apply(boxes, scores).unbind(1)
        return images, labels, boxes[images, places], scores[images, labels, places]


def test_a_detector_with_its_suppression(tmp_path):
    torch.manual_seed(0)
    path, options = tmp_path / "detector.onnx", {"dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}, "dynamo": False}
    torch.onnx.export(Detector(), (torch.randn(2, 3, 16, 16),), path, input_names=["x"], **options)
    random = np.random.default_rng(0)
    feeds = [{"x": random.standard_normal(shape, np.float32)} for shape in [(1, 3, 64, 48), (3, 3, 21, 37)]]
    assert all(len(onnx_runtime(path)(feed)[0]) > 20 for feed in feeds)
    agree(onnx.load(path), tmp_path, lambda graph: feeds)


class Branching(torch.nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() @ x.cos().t(), lambda x: -x @ x.exp().t(), (x,))


def lengths(graph):
    for seed, length in enumerate([1, 2, 7, 7, 40]):
        yield {"x": np.random.default_rng(seed).standard_normal((length, 6), np.float32)}


@pytest.mark.parametrize(
    ("module", "way"),
    [(Decoder, "script"), (Listing, "script"), (Detections, "trace"), (Detections, "dynamo"), (Branching, "dynamo")],
)
def test_export(module, way, tmp_path):
    torch.manual_seed(0)
    model, path = module().eval(), tmp_path / "exported.onnx"
    if way == "dynamo":
        options = {"dynamic_shapes": [{0: "n"}], "external_data": False}
    else:
        options = {"dynamic_axes": {"x": {0: "n"}}, "dynamo": False}
    model = torch.jit.script(model) if way == "script" else model
    torch.onnx.export(model, (torch.randn(30, 6),), path, input_names=["x"], **options)
    graph = agree(onnx.load(path), tmp_path, lengths)
    assert any(node.kind == "control" for node in graph.nodes)
