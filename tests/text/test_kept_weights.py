"""A GGUF file's packed weights come from the cache, but only while the file is the same."""

import os

import numpy as np
import pytest

import hybrid as hy
from hybrid.text.cpu import weights
from tests.text.tiny_models import write_llama


@pytest.mark.slow
def test_weights_are_packed_once_for_each_content_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "cache"))
    decoder, contents, path = hy.text.load_decoder(write_llama(tmp_path)), [], tmp_path / "model.gguf"
    for _ in range(2):
        hy.text.save_gguf(decoder, path, tokenizer=tmp_path, quantize="Q8_0")
        contents.append(path.read_bytes())
        decoder.load_state_dict({name: -each for name, each in decoder.state_dict().items()})
    assert len(contents[0]) == len(contents[1])
    fills, fill, dates = [], weights._fill, path.stat()
    monkeypatch.setattr(weights, "_fill", lambda *arguments: fills.append(fill(*arguments)))

    def load(content, **options):
        path.write_bytes(content)
        os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
        return hy.text.load(path, **options)

    models = [load(contents[number]) for number in (0, 0, 1, 1)]
    assert len(fills) == 2
    models.append(load(contents[1], quantize="Q4_0"))
    path.write_bytes(b"")
    first, kept, other, other_kept, narrower = (each.sequence().feed([1, 2, 3]) for each in models)
    assert np.array_equal(first, kept) and np.array_equal(other, other_kept)
    assert not np.allclose(first, other) and not np.allclose(other, narrower)
