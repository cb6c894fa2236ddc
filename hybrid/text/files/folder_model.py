"""A model from a Hugging Face folder. Only JSON and safetensors are read, so none of its code ever runs."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.ir.ops.gguf_types import FLOATS
from hybrid.text.config import Config
from hybrid.text.files import views
from hybrid.text.files.families import FAMILIES
from hybrid.text.files.folder_config import folder_config, text_settings
from hybrid.text.files.parameters import by_stored_name, matched
from hybrid.text.files.settings import Settings, read_settings
from hybrid.text.files.stored import StoredTensor
from hybrid.text.files.tensor_data import DataFile
from hybrid.training.tensor_file import read_header

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

_KINDS = {dtype.name: kind for kind, dtype in FLOATS.items()}
_WRAPPERS = re.compile(r"\A(?:model\.|transformer\.|language_model\.)+")
_NOT_WEIGHTS = re.compile(r"\A(vision_tower|multi_modal_projector)\.|\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)\Z")
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})(\..*)")


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    index = read_settings(folder / INDEX)
    names = index.table("weight_map").values()
    if not names or not all(isinstance(name, str) and re.fullmatch(r"[^/\\:\0]+\.safetensors", name) for name in names):
        index.fail("weight_map", "the names of safetensors files in the same folder")
    return sorted(set(names))


def open_folder(folder: Path, context: int | None) -> tuple[Config, dict[str, StoredTensor], frozenset[int]]:
    """The settings, the weights and the tokens that end a text."""
    if (folder / "adapter_config.json").exists():
        raise UnsupportedError(f"{folder} holds an adapter; merge it into its model first")
    if not (folder / "config.json").exists():
        raise FormatError(f"{folder} holds no model: it has neither config.json nor a GGUF file")
    settings = text_settings(read_settings(folder / "config.json"))
    config, tensors = folder_config(settings, context), _tensors(folder)
    family = FAMILIES[config.family]
    names = family.folder_names
    if config.tied and (head := tensors.get("lm_head.weight")):
        if _equal(head, tensors.setdefault(f"{names['embedding']}.weight", head)):
            del tensors["lm_head.weight"]
        else:  # transformers then leaves them apart too
            config = replace(config, tied=False)
    if any(name.endswith("experts.gate_up_proj.weight") for name in tensors):
        names |= dict.fromkeys(("experts.gate", "experts.up"), "mlp.experts.gate_up_proj")
    for name, tensor in tensors.items():
        if family.transposed and name.startswith(f"{family.folder_layers}.") and len(tensor.shape) == 2:
            tensors[name] = views.transposed(tensor)
    weights = matched(tensors, by_stored_name(config, names, family.folder_layers), str(folder))
    by_depth = config.family == "gpt2" and settings.flag("scale_attn_by_inverse_layer_idx")
    for name, tensor in weights.items():
        if family.norms_less_one and name.endswith("norm.weight"):
            weights[name] = views.mapped(tensor, partial(np.add, 1))
        if by_depth and ".query." in name:
            weights[name] = views.mapped(tensor, partial(np.multiply, 1 / (int(name.split(".")[1]) + 1)))
    return config, weights, frozenset(each for each in _end_tokens(folder, settings) if 0 <= each < config.vocabulary)


def _tensors(folder: Path) -> dict[str, StoredTensor]:
    """Under their names within the text model, and with each layer's experts stacked."""
    tensors: dict[str, StoredTensor] = {}
    for file_name in weight_files(folder):
        if not (folder / file_name).exists():
            hint = "; pickled weights can run code, and are not read" if any(folder.glob("pytorch_model*.bin")) else ""
            raise FormatError(f"{folder} lacks {file_name}{hint}")
        file = DataFile(folder / file_name)
        try:
            entries, _ = read_header(file.stream)
        except FormatError as error:
            raise FormatError(f"{file.path} {error}") from None
        offset = file.stream.tell()
        for given, entry in entries.items():
            name = _WRAPPERS.sub("", given)
            if name.endswith("_proj"):  # stacked experts have no ending
                name += ".weight"
            if name in tensors:
                raise FormatError(f"{folder} has the tensor {given} twice")
            if not _NOT_WEIGHTS.search(name):
                if entry.dtype.name not in _KINDS:
                    raise UnsupportedError(
                        f"{file.path} has {given} as {entry.dtype.name}; expected {', '.join(_KINDS)}"
                    )
                tensors[name] = file.tensor(_KINDS[entry.dtype.name], entry.shape, offset, entry.nbytes)
            offset += entry.nbytes
    stacks: dict[str, dict[int, StoredTensor]] = {}
    for match in filter(None, map(_EXPERT.fullmatch, list(tensors))):
        stacks.setdefault(match[1] + match[3], {})[int(match[2])] = tensors.pop(match[0])
    for name, experts in stacks.items():
        forms = {(each.kind, each.shape) for each in experts.values()}
        if max(experts) >= len(experts) or len(forms) > 1 or len(experts[0].shape) != 2:
            raise FormatError(f"{folder} lacks an expert of {name}, or they are not matrices of one type and shape")
        tensors[name] = views.stacked([experts[number] for number in range(len(experts))])
    return tensors


def _equal(one: StoredTensor, other: StoredTensor) -> bool:
    if (one.kind, one.shape) != (other.kind, other.shape) or len(one.shape) != 2 or 0 in one.shape:
        return False
    return all(np.array_equal(one.rows(*span), other.rows(*span)) for span in views.pieces(one))


def _end_tokens(folder: Path, settings: Settings) -> list[int]:
    if (path := folder / "generation_config.json").exists():
        generation = read_settings(path)
        settings = settings if generation.get("eos_token_id") is None else generation
    given = settings.get("eos_token_id", [])
    ids = given if isinstance(given, list) else [given]
    if not all(type(each) is int for each in ids):
        settings.fail("eos_token_id", "a token's id, or a list of them")
    return ids
