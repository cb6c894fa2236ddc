"""SentencePiece's tokenizer.model, which is all that some older folders have."""

from __future__ import annotations

import tokenizers
from tokenizers import decoders, models, normalizers

from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.onnx.wire import Message
from hybrid.text.tokens.gguf_vocabulary import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from hybrid.text.tokens.vocabulary import SPACE

# The numbers of the fields: of the model, of a piece, of the trainer's settings, and of the normaliser's.
_PIECES, _TRAINER, _NORMALISER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_METHOD, _SPACE_AFTER = 3, 24
_CHARACTER_MAP, _SPACE_BEFORE, _JOINS_SPACES = 2, 3, 4
_BYTE_PAIRS = 2


def sentencepiece_tokenizer(data: bytes, source: str) -> tokenizers.Tokenizer:
    """Only byte pairs without normalising, as every family here has them."""
    try:
        model = Message(data, slice(0, len(data)))
        pieces = [
            (each.text(_TEXT), each.real(_SCORE), each.integer(_KIND) or NORMAL) for each in model.messages(_PIECES)
        ]
        trainer, normaliser = model.message(_TRAINER), model.message(_NORMALISER)
    except FormatError as error:
        raise FormatError(f"{source} is damaged, or no SentencePiece model: {error}") from None
    if not pieces or not model.has(_NORMALISER):  # which comes last
        raise FormatError(f"{source} is cut short, or no SentencePiece model")

    def is_on(field: int) -> bool:
        return normaliser.integers(field)[-1:] != [0]

    normalises = is_on(_JOINS_SPACES) or any(span.stop > span.start for span in normaliser.spans(_CHARACTER_MAP))
    if trainer.integer(_METHOD) != _BYTE_PAIRS or trainer.integer(_SPACE_AFTER) or normalises:
        raise UnsupportedError(f"{source} normalises its text or is no BPE model; the folder needs a tokenizer.json")
    ids = {text: id for id, (text, _, _) in enumerate(pieces)}
    merged = [text for text, _, kind in sorted(pieces, key=lambda piece: -piece[1]) if kind == NORMAL]
    merges = [(x[:n], x[n:]) for x in merged for n in range(1, len(x)) if x[:n] in ids and x[n:] in ids]
    unknown = next((text for text, _, kind in pieces if kind == UNKNOWN), None)
    whole = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if is_on(_SPACE_BEFORE) else []
    whole.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    whole.decoder = decoders.Metaspace(SPACE, "always" if prefix else "never", split=False)
    whole.add_special_tokens([text for text, _, kind in pieces if kind in (UNKNOWN, CONTROL)])
    whole.add_tokens([text for text, _, kind in pieces if kind == USER_DEFINED])
    return whole
