"""MiniLM as ONNX Runtime's optimiser and quantisers write it, and SmolLM2 laid out as its GenAI builder does."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.published import Workload

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _downloaded(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file))


def _minilm() -> Path:
    return _downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def _optimised(path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(_minilm()), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def _dynamic(path: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    source = encoder("optimised", path.parent)
    quantize_dynamic(source, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def _in_4_bits(model: object, path: Path, accuracy_level: int | None) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=accuracy_level)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def _normal_floats(path: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(onnx.load(_minilm()), MatMulBnb4Quantizer.NF4, 64)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


ENCODERS: dict[str, Callable[[Path], None]] = {
    "optimised": _optimised,
    "dynamic": _dynamic,
    "q4": lambda path: _in_4_bits(str(_minilm()), path, None),
    "q4-int8": lambda path: _in_4_bits(str(_minilm()), path, 4),
    "bnb4": _normal_floats,
}


def encoder(form: str, folder: Path) -> Path:
    if not (path := folder / f"minilm-{form}.onnx").exists():
        ENCODERS[form](path)
    return path


def _llama(name: str) -> object:
    from onnx import TensorProto, helper, numpy_helper
    from safetensors import safe_open

    config, nodes, weights = json.loads(_downloaded(name, "config.json").read_text()), [], []
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    size, epsilon = config["hidden_size"] // heads, config["rms_norm_eps"]
    tensors = safe_open(_downloaded(name, "model.safetensors"), "pt")

    def stored(key: str) -> np.ndarray:
        return tensors.get_tensor(f"model.{key}.weight").float().numpy()

    def weight(array: np.ndarray) -> str:
        weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(weights)}"))
        return weights[-1].name

    def op(kind: str, *inputs: str, more: tuple[str, ...] = (), result: str = "", **attributes: object) -> str:
        domain, _, kind = kind.rpartition(".")
        result = result or f"v{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [result, *more], f"n{len(nodes)}", domain=domain, **attributes))
        return result

    def linear(x: str, *keys: str, result: str = "") -> str:
        return op("MatMul", x, weight(np.concatenate([stored(key) for key in keys]).T), result=result)

    def norm(x: str, skip: str, key: str) -> tuple[str, str]:
        kind, total = "com.microsoft.SkipSimplifiedLayerNormalization", f"{key}.sum"
        return op(kind, x, skip, weight(stored(key)), more=("", "", total), epsilon=epsilon), total

    angles = np.outer(np.arange(2048), config["rope_theta"] ** -(np.arange(0, size, 2) / size))
    tables = [weight(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]
    one = weight(np.array([1]))
    last = op("Cast", op("Sub", op("ReduceSum", "attention_mask", one), one), to=TensorProto.INT32)
    total = op("Cast", op("Gather", op("Shape", "attention_mask"), weight(np.array(1))), to=TensorProto.INT32)
    skip, caches = op("Gather", weight(stored("embed_tokens")), "input_ids"), []
    x = op("SimplifiedLayerNormalization", skip, weight(stored("layers.0.input_layernorm")), epsilon=epsilon)
    for number in range(layers := config["num_hidden_layers"]):
        own, layer = [f"{number}.key", f"{number}.value"], f"layers.{number}"
        packed = linear(x, *(f"{layer}.self_attn.{each}_proj" for each in "qkv"))
        operands = packed, "", "", *(f"past_key_values.{each}" for each in own), last, total, *tables
        present, settings = tuple(f"present.{each}" for each in own), {"num_heads": heads, "kv_num_heads": shared}
        x = op("com.microsoft.GroupQueryAttention", *operands, more=present, do_rotary=1, **settings)
        x, skip = norm(linear(x, f"{layer}.self_attn.o_proj"), skip, f"{layer}.post_attention_layernorm")
        gate, up = (linear(x, f"{layer}.mlp.{each}_proj") for each in ("gate", "up"))
        x = linear(op("Mul", op("Mul", gate, op("Sigmoid", gate)), up), f"{layer}.mlp.down_proj")
        x, skip = norm(x, skip, f"layers.{number + 1}.input_layernorm" if number + 1 < layers else "norm")
        caches += own
    linear(x, "embed_tokens", result="logits")

    def port(name: str, *shape: int | str, kind: int = TensorProto.FLOAT) -> object:
        return helper.make_tensor_value_info(name, kind, ["batch", *shape])

    inputs = [port(*each, kind=TensorProto.INT64) for each in (("input_ids", "length"), ("attention_mask", "total"))]
    inputs += [port(f"past_key_values.{each}", shared, "past", size) for each in caches]
    outputs = [port("logits", "length", config["vocab_size"])]
    outputs += [port(f"present.{each}", shared, "total", size) for each in caches]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def decoder(folder: Path) -> Path:
    if not (path := folder / "smollm2-q4-int8.onnx").exists():
        _in_4_bits(_llama(DECODER), path, 4)
    return path


def decoder_inputs(tokens: np.ndarray, caches: list[np.ndarray]) -> dict[str, np.ndarray]:
    names = (f"past_key_values.{n // 2}.{('key', 'value')[n % 2]}" for n in range(len(caches)))
    mask = np.ones((len(tokens), caches[0].shape[2] + tokens.shape[1]), np.int64)
    return {"input_ids": tokens, "attention_mask": mask, **dict(zip(names, caches, strict=True))}


def empty_caches() -> list[np.ndarray]:
    return [np.zeros((1, 3, 0, 64), np.float32)] * 60


def _tokens(length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1000, 20000, (1, length))


def _encoding(form: str, lengths: range, folder: Path) -> Workload:
    tokens = map(_tokens, lengths)
    calls = [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)} for x in tokens]
    return Workload(encoder(form, folder), calls, 0.15 if form in ("dynamic", "q4-int8") else 1e-4)


def _prompt(folder: Path) -> Workload:
    return Workload(decoder(folder), [decoder_inputs(_tokens(n), empty_caches()) for n in range(100, 160, 19)], 0.15)


def _next_token(folder: Path) -> Workload:
    import onnxruntime

    session = onnxruntime.InferenceSession(decoder(folder), providers=["CPUExecutionProvider"])
    _, *caches = session.run(None, decoder_inputs(_tokens(260), empty_caches()))
    calls = [decoder_inputs(_tokens(1), [x[:, :, :n].copy() for x in caches]) for n in range(20, 260, 47)]
    return Workload(decoder(folder), calls, 0.15)


WORKLOADS = {
    **{f"minilm.{form}": partial(_encoding, form, range(8, 129, 17)) for form in ENCODERS},
    "smollm2.prompt": _prompt,
    "smollm2.token": _next_token,
}
