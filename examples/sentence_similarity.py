"""Embeds sentences with MiniLM, compiled from its ONNX file, and ranks them by similarity to a query.

pip install ".[examples]"
python examples/sentence_similarity.py ["a query" ["a sentence" ...]]
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import hybrid as hy

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my code run faster?"
SENTENCES = [
    "The bread needs another ten minutes in the oven.",
    "Profile the program first, then optimise its slowest loop.",
    "Our train to Lisbon leaves at noon.",
    "She ran her fastest marathon in the rain.",
    "A compiler translates source text into machine instructions.",
]


def embed(sentences: list[str]) -> np.ndarray:
    """One vector of length 1 for each sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    # The batch size and the length stay dynamic, so this program serves any list of sentences.
    program = hy.compile(hy.onnx.load(hf_hub_download(MODEL, "onnx/model.onnx")))

    encoded = tokenizer.encode_batch(sentences)
    mask = np.array([each.attention_mask for each in encoded])
    states = program(
        input_ids=[each.ids for each in encoded],
        attention_mask=mask,
        token_type_ids=[each.type_ids for each in encoded],
    )
    pooled = (states * mask[..., None]).sum(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def main(query: str = QUERY, *given: str) -> None:
    sentences = list(given) or SENTENCES
    vectors = embed([query, *sentences])
    print(query)
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main(*sys.argv[1:])
