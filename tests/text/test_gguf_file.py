"""The reader of GGUF files, against files from the `gguf` package."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from hybrid.ir.base.errors import Error, FormatError, OutOfRangeError, UnsupportedError
from hybrid.ir.ops.gguf_types import ENCODINGS
from hybrid.text.files.gguf_file import read_gguf

RNG = np.random.default_rng(0)
TENSORS = {
    "vector": RNG.standard_normal(5, np.float32),
    "matrix": RNG.standard_normal((7, 3)).astype(np.float16),
    "stack": RNG.standard_normal((2, 3, 64), np.float32),
}


def write(path, values=(), tensors=TENSORS, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in dict(values).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def patched(path, after, skip, new):
    """Overwrites the bytes that lie `skip` past the end of `after`."""
    data = path.read_bytes()
    at = data.index(after) + len(after) + skip
    path.write_bytes(data[:at] + new + data[at + len(new) :])
    return path


def assert_holds_the_tensors(file):
    assert list(file.tensors) == list(TENSORS)
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(file.tensors[name].floats(), array.astype(np.float32), strict=True)


@pytest.mark.parametrize(("version", "alignment"), [(3, None), (2, 8), (3, 256)])
def test_values_and_tensors(tmp_path, version, alignment):
    values = {"int": -3, "real": 0.5, "flag": True, "text": "naïve\r\n", "ints": [1, 2], "nested": [["a"], ["b", ""]]}
    file = read_gguf(patched(write(tmp_path / "a.gguf", values, alignment=alignment), b"GGUF", 0, bytes([version])))
    assert repr({key: file.metadata[key] for key in values}) == repr(values)
    assert_holds_the_tensors(file)


def test_the_types_are_those_of_the_gguf_package():
    for kind in gguf.GGMLQuantizationType:
        if kind.name in ENCODINGS:
            assert ENCODINGS[kind.name][:3] == (kind.value, *gguf.GGML_QUANT_SIZES[kind])


def test_a_long_list_of_awkward_texts(tmp_path):
    texts = [f"é{number}" for number in range(30000)]
    awkward = ["", "\0", "a\0b", "\0a", "a\0", "x" * 256, "y" * 200000, "\1\0\0\0\0\0\0\0z"]
    for number, text in enumerate(awkward):
        texts[1000 * number] = texts[20000 + number] = texts[-1 - number] = text
    file = read_gguf(write(tmp_path / "a.gguf", {"tokens": texts, "merges": texts[8000:9000], "after": 1}, {}))
    assert file.metadata["tokens"] == texts and file.metadata["merges"] == texts[8000:9000] and not file.tensors


def test_rows_from_several_threads(tmp_path):
    tensor = read_gguf(write(tmp_path / "a.gguf")).tensors["stack"]
    with ThreadPoolExecutor(3) as pool:
        rows = list(pool.map(lambda n: tensor.rows(n % 6, n % 6 + 1), range(60)))
    assert np.concatenate(rows).tobytes() == TENSORS["stack"].tobytes() * 10
    with pytest.raises(OutOfRangeError):
        tensor.rows(5, 7)


def test_shards(tmp_path):
    write(tmp_path / "a.gguf", {"key": 1}, split_max_tensors=1)
    shards = sorted(tmp_path.iterdir())
    for shard in shards:
        assert_holds_the_tensors(file := read_gguf(shard))
        assert file.metadata["key"] == 1
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(FormatError, match="is not shard 3"):
        read_gguf(shards[0])
    shards[1].unlink()
    with pytest.raises(FormatError, match=r"a-00002-of-00003\.gguf is missing"):
        read_gguf(shards[0])
    with pytest.raises(FormatError, match="names must end like"):
        read_gguf(shards[0].rename(tmp_path / "renamed.gguf"))


def test_a_file_cut_anywhere(tmp_path):
    path = write(tmp_path / "a.gguf", {"list": ["a", "b"]})
    opened, size = read_gguf(path), path.stat().st_size
    for length in [size - 1, *range(size - 2, -1, -7)]:
        os.truncate(path, length)
        with pytest.raises(FormatError, match=r"cut short|no GGUF file"):
            read_gguf(path)
    with pytest.raises(FormatError, match="cut short after it was opened"):
        opened.tensors["matrix"].floats()


@pytest.mark.parametrize(
    ("after", "skip", "new", "message"),
    [
        (b"", 0, b"version https://git-lfs", "Git LFS"),
        (b"", 0, b"<htm", "no GGUF file"),
        (b"GGUF", 0, b"\1", "version 1"),
        (b"GGUF", 0, b"\0\0\0\3", "big-endian"),
        (b"GGUF", 4, b"\xff" * 8, "tensors, and the limit"),
        (b"GGUF", 12, b"\xff" * 8, "metadata entries, and the limit"),
        (b"GGUF", 20, b"\xff" * 8, "past its end"),
        (b"list", 0, b"\x63", "unknown type 99"),
        (b"list", 8, b"\xff" * 8, "items in a list"),
        (b"list", 24, b"\xff", "not UTF-8"),
        (b"list", 0, struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 12, "nested"),
        (b"general.alignment", 4, b"\3", "no power of 2"),
        (b"vector", 0, b"\5", "axes"),
        (b"vector", 4, b"\x09", "overlaps"),
        (b"vector", 12, b"\2", "whole blocks of Q4_0"),
        (b"vector", 16, b"\4", "not aligned"),
        (b"vector", 20, b"\4", "vector ends at"),
        (b"matrix", -6, b"vector", "vector twice"),
    ],
)
def test_damage_is_named(tmp_path, after, skip, new, message):
    with pytest.raises(Error, match=message):
        read_gguf(patched(write(tmp_path / "a.gguf", {"list": ["a"]}, alignment=32), after, skip, new))


def test_a_tensor_of_an_unknown_type_is_listed_but_not_read(tmp_path):
    tensor = read_gguf(patched(write(tmp_path / "a.gguf"), b"vector", 12, b"\xc8")).tensors["vector"]
    assert (tensor.kind, tensor.shape) == ("type 200", (5,))
    with pytest.raises(UnsupportedError, match="unknown type 200"):
        tensor.floats()
