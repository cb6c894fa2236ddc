"""Tiny, untrained models of transformers and timm, each with its inputs at any size."""

import os
import sys
from functools import cache
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_structure

import hybrid as hy

SIZES = ({"batch": 2, "length": 12}, {"batch": 1, "length": 7}, {"batch": 3, "length": 19})
TEXT, BATCH = {0: "batch", 1: "length"}, {0: "batch"}


class Design(NamedTuple):
    make: object
    inputs: object  # gives the keyword inputs for a batch size and a length
    dynamic: dict


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -3:] = 0
    return {"input_ids": torch.randint(3, 90, (batch, length)), "attention_mask": mask}


def built(name, options):
    def make():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**options))

    return make


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
SEQUENCES = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
SEQUENCES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


def text(name, **options):
    options = {**SMALL, "vocab_size": 99, "pad_token_id": 1, "use_cache": False, **options}
    return Design(built(name, options), tokens, {"input_ids": TEXT, "attention_mask": TEXT})


def translator(name, **options):
    def inputs(batch, length):
        return {**tokens(batch, length), "decoder_input_ids": torch.randint(3, 90, (batch, length // 2))}

    dynamic = {"input_ids": TEXT, "attention_mask": TEXT, "decoder_input_ids": {0: "batch", 1: "written"}}
    return Design(built(name, {"vocab_size": 99, "use_cache": False, **options}), inputs, dynamic)


def pictures(make, key, side=None):
    """Without a `side`, the height and width are dynamic too."""

    def inputs(batch, length):
        return {key: torch.randn(batch, 3, side or 8 * length, side or 8 * length + 17)}

    return Design(make, inputs, {key: BATCH if side else {0: "batch", 2: "height", 3: "width"}})


def vision(name, side=None, **options):
    return pictures(built(name, options), "pixel_values", side)


def speech(name, **options):
    options = {**SMALL, "conv_dim": (8, 8), "conv_stride": (4, 3), "conv_kernel": (6, 4), **options}
    options |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    inputs = lambda batch, length: {"input_values": torch.randn(batch, 31 * length)}  # noqa: E731
    return Design(built(name, options), inputs, {"input_values": TEXT})


@cache
def timm():
    """It imports torchvision for its data pipelines only, and PyPI's torchvision does not fit a CPU build of torch."""
    if "HYBRID_TIMM" not in os.environ and not os.environ.get("CI"):
        pytest.skip("needs HYBRID_TIMM, a folder from `pip install --no-deps --target FOLDER timm`")
    parts = "", ".ops", ".ops.misc", ".models", ".models.feature_extraction", ".transforms", ".transforms.functional"
    stand_ins = {f"torchvision{part}": mock.MagicMock() for part in (*parts, ".datasets")}
    stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (torch.nn.Module,), {})
    stand_ins["torchvision.transforms"].RandomCrop = object
    sys.modules.update(stand_ins)
    try:
        with mock.patch.object(sys, "path", [*sys.path, os.environ["HYBRID_TIMM"]]):
            import timm
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return timm


def from_timm(name, side=None, **options):
    return pictures(lambda: timm().create_model(name, num_classes=7, **options), "x", side)


def whisper_inputs(batch, length):
    return {"input_features": torch.randn(batch, 8, 40), "decoder_input_ids": torch.randint(3, 90, (batch, length))}


def clip_inputs(batch, length):
    return {**tokens(batch, length), "pixel_values": torch.randn(batch + 1, 3, 16, 16)}


def backbone(*stages):
    return transformers.ResNetConfig(**RESNET, out_features=[f"stage{stage}" for stage in stages])


TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1, "use_cache": False}
PATCHES = {**SMALL, "image_size": 16, "patch_size": 4}
ARCHITECTURES = {
    "bert": text("BertForMaskedLM"),
    "roberta": text("RobertaModel"),
    "deberta": text("DebertaV2Model", relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]),
    "modernbert": text("ModernBertModel", num_hidden_layers=2, local_attention=4),
    "gpt2": text("GPT2LMHeadModel"),
    "llama": text("LlamaForCausalLM", num_key_value_heads=2),
    "gemma2": text("Gemma2ForCausalLM", num_key_value_heads=1, head_dim=8, sliding_window=4),
    "bloom": text("BloomForCausalLM"),
    "mixtral": text("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=4),
    "mpt": text("MptForCausalLM"),
    "t5": translator("T5ForConditionalGeneration", d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2),
    "bart": translator("BartModel", **SEQUENCES),
    "vit": vision("ViTForImageClassification", 16, **PATCHES),
    "swin": vision("SwinModel", 32, image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4),
    "resnet": vision("ResNetForImageClassification", **RESNET),
    "convnextv2": vision("ConvNextV2Model", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "segformer": vision(
        "SegformerForSemanticSegmentation", num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[8, 16], sr_ratios=[2, 1]
    ),
    "clip": Design(
        built("CLIPModel", {"text_config": {**SMALL, "vocab_size": 99, "eos_token_id": 2}, "vision_config": PATCHES}),
        clip_inputs,
        {"input_ids": TEXT, "attention_mask": TEXT, "pixel_values": {0: "images"}},
    ),
    "wav2vec2": speech("Wav2Vec2ForCTC"),
    "wavlm": speech("WavLMModel"),
    "whisper": Design(
        built(
            "WhisperModel", {**SEQUENCES, **TOKEN_IDS, "vocab_size": 99, "num_mel_bins": 8, "max_source_positions": 20}
        ),
        whisper_inputs,
        {"input_features": BATCH, "decoder_input_ids": TEXT},
    ),
    "yolos": vision("YolosForObjectDetection", 24, **{**PATCHES, "image_size": [16, 16]}, num_detection_tokens=5),
    "detr": vision("DetrForObjectDetection", 32, **SEQUENCES, backbone_config=backbone(2), num_queries=5),
    "deformable_detr": vision(
        "DeformableDetrModel",
        32,
        **SEQUENCES,
        backbone_config=backbone(1, 2),
        num_feature_levels=2,
        num_queries=5,
    ),
    "timm_efficientnet": from_timm("test_efficientnet"),
    "timm_byobnet": from_timm("test_byobnet", 64),
    "timm_nfnet": from_timm("test_nfnet", 64),
    "timm_eva": from_timm("eva02_tiny_patch14_224", 28, img_size=28, depth=1, embed_dim=48),
    "timm_resnet": from_timm("test_resnet"),
}


def check(design, sizes=SIZES):
    """The first sizes are the example's."""
    torch.manual_seed(0)
    model = design.make().eval()
    with torch.no_grad():
        for parameter in model.parameters():  # many start at 0, which would hide their layers
            parameter += 0.05 * torch.randn_like(parameter)
    program = hy.compile(model, kwargs=design.inputs(**sizes[0]), dynamic=design.dynamic)
    for each in sizes[1:]:
        inputs = design.inputs(**each)
        with torch.no_grad():
            expected, result = model(**inputs), program(**inputs)
        assert tree_structure(result) == tree_structure(expected)
        for ours, theirs in zip(tree_leaves(result), tree_leaves(expected), strict=True):
            assert theirs.isfinite().all()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4 * float(theirs.abs().max()))
    return program
