"""A short use of each part of an installed hybrid that depends on the platform. It needs only the `text` extra.

`python tour.py first` and then `python tour.py again` run in a folder that `test_platforms.prepare` filled. Each checks
what it can by itself, and leaves its numbers in a file, to be compared with another platform's.
"""

import platform
import sys
import sysconfig
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import hybrid as hy
from hybrid import nn

FOLDER = Path("données 数")
THREADS = 3


def assert_close(actual, expected, tolerance=1e-4, about=""):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(
        actual, expected, rtol=0, equal_nan=False, atol=tolerance * np.abs(expected).max(initial=0), err_msg=about
    )


def images(count):
    return np.random.default_rng(count).standard_normal((count, 16, 12, 12), np.float32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        hy.manual_seed(0)
        self.conv, self.norm, self.head = nn.Conv2d(16, 32, 3, padding=1), nn.LayerNorm(32), nn.Linear(32, 40)

    def forward(self, x):
        x = self.norm(self.conv(x).relu().flatten(2).mT)
        return self.head(nn.functional.scaled_dot_product_attention(x, x, x).mean(1))


def network(**options):
    return hy.compile(Net(), images(2), dynamic=[{0: "batch"}], threads=THREADS, **options)


def compiling():
    program, x = network(), images(9)
    assert_close(program(x), Net()(hy.tensor(x)).detach().numpy())
    assert len(program.profile(x).kernels) == len(program.kernels)
    return program(x)


def narrow_types():
    hy.manual_seed(0)
    layer, x = nn.Linear(144, 40), images(1).reshape(16, 144)
    for precision in ("int8", "bfloat16"):
        program = hy.compile(layer, x, precision=precision)
        assert_close(program(x), layer(hy.tensor(x)).detach().numpy(), 2e-2)
    return hy.compile(lambda x: (x.half() * 3).float(), x)(x)


def products_of_bytes():
    """These are exact, whichever instructions multiply them."""
    rng = np.random.default_rng(0)
    x, weights = rng.integers(0, 256, (9, 72), np.uint8), rng.integers(-128, 128, (72, 40), np.int8)
    product = hy.compile(lambda x: x.int() @ hy.tensor(weights).int(), x)(x)
    assert np.array_equal(product, x.astype(int) @ weights)
    return product


def a_depthwise_block():
    """It is large enough to run a strip of the image at a time."""
    hy.manual_seed(0)
    depthwise = nn.Conv2d(96, 96, 3, padding=1, groups=96)
    block = nn.Sequential(nn.Conv2d(16, 96, 1), nn.ReLU(), depthwise, nn.ReLU(), nn.Conv2d(96, 16, 1))
    x = hy.randn(1, 16, 56, 56)
    return hy.compile(block, x, threads=2)(x.numpy())


def calls_from_threads():
    """Each thread also compiles, at the same time as the others."""
    program, batches = network(), [images(count) for count in range(1, 5)]
    expected = [program(x) for x in batches]

    def work(number):
        scaled = hy.compile(lambda y: y * (number + 2), expected[number])
        for _ in range(10):
            assert_close(scaled(program(batches[number])), expected[number] * (number + 2), 1e-6)

    with ThreadPoolExecutor(len(batches)) as pool:
        list(pool.map(work, range(len(batches))))
    return np.concatenate(expected)


def loops_and_the_c_library():
    def function(x):
        halved = hy.while_loop(lambda x: x.max() > 1, lambda x: (x / 2,), (x[x > 0],))[0]
        return halved.atan() + halved.pow(halved) + halved.fmod(0.3) + halved.double().sin().float()

    x = 9 * images(1).ravel()[:50]
    result = hy.compile(function, x, dynamic=[{0: "n"}])(x)
    assert_close(result, function(hy.tensor(x)).numpy())
    return result


def a_bad_index():
    program = hy.compile(lambda table, at: table[at], hy.ones(4), hy.tensor([0, 0]))
    try:
        program([5, 6, 7, 8], [0, 4])
    except hy.OutOfRangeError:
        return program([5, 6, 7, 8], [3, 0])
    raise AssertionError("the index was not checked")


def saving():
    """A file is replaced while a program from it lives, which Windows allows least."""
    program, x, path = network(), images(3), FOLDER / "saved here.hyb"
    program.save(path)
    loaded = hy.Program.load(path, trust=True)
    program.save(path)
    assert_close(loaded(x), program(x), 1e-6)
    return loaded(x)


def loading():
    return hy.Program.load(FOLDER / "saved here.hyb", trust=True)(images(3))


def a_file_from_elsewhere():
    """Its machine code is for Linux on x86-64, and must run nowhere else."""
    with warnings.catch_warnings(record=True, action="always") as compiled_anew:
        program = hy.Program.load(FOLDER / "net.hyb", trust=True)
    assert len(compiled_anew) == ((sys.platform, platform.machine()) != ("linux", "x86_64"))
    return program(images(3))


def an_onnx_file():
    return hy.compile(hy.onnx.load(FOLDER / "net.onnx"), threads=THREADS)(images(3))


def training():
    """The data comes from processes, and the weights go through a checkpoint."""
    x = hy.tensor(images(2).reshape(-1, 24))
    data = hy.utils.data.TensorDataset(x, x[:, :4].argmax(1))
    batches = list(hy.utils.data.DataLoader(data, batch_size=32, num_workers=1))

    def trained(wrap):
        hy.manual_seed(0)
        model = nn.Sequential(nn.Linear(24, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))
        optimizer = hy.optim.AdamW(model.parameters(), lr=0.02)

        @wrap
        def step(x, labels):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            return loss

        losses = [step(*batch).item() for batch in 3 * batches]
        assert losses[-1] < losses[0] / 2
        hy.save(model.state_dict(), FOLDER / "weights.safetensors")
        return np.append(losses, hy.load(FOLDER / "weights.safetensors")["3.weight"].numpy())

    compiled = trained(lambda step: hy.jit(step, threads=THREADS))
    assert_close(compiled, trained(lambda step: step))
    return compiled


def text():
    model = hy.text.load(FOLDER / "llama", threads=THREADS)
    return model.sequence().feed(model.tokenizer.encode("once upon a time"), all_logits=True)


PARTS = {
    "first": [
        *(compiling, narrow_types, products_of_bytes, a_depthwise_block),
        *(calls_from_threads, loops_and_the_c_library, a_bad_index),
        *(saving, loading, a_file_from_elsewhere, an_onnx_file, training, text),
    ],
    "again": [loading, an_onnx_file, loops_and_the_c_library, text],
}

if __name__ == "__main__":
    stage = sys.argv[1]
    np.savez(stage, **{part.__name__: part() for part in PARTS[stage]})
    assert ("llvmlite.binding" in sys.modules) == (stage == "first"), "only the first start has anything to compile"
    version = sysconfig.get_python_version() + ("" if getattr(sys, "_is_gil_enabled", lambda: True)() else "t")
    print(sys.platform, platform.machine(), version, Path(hy.__file__).parents[1].name)
