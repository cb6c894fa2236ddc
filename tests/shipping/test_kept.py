"""Programs that the cache keeps whole: they start without the compiler, and are never stale."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import hybrid as hy
from hybrid.runtime import kept_programs, loading
from hybrid.runtime.cpu import cache, host, huge_pages
from hybrid.runtime.cpu.executable import LinkedExecutable
from hybrid.runtime.model_copies import Original

ROOT = Path(__file__).parents[2]
X = np.arange(8, dtype=np.float32).reshape(2, 4)
posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX's permissions and links")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "_later", lambda work: work())
    return tmp_path / "cache"


def model(scale, columns=8, noisy=False):
    """Each output is `scale` times its row's sum."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p" if noisy else "y"])]
    nodes += [helper.make_node("RandomNormalLike", ["p"], ["y"])] if noisy else []
    x, y = (helper.make_tensor_value_info(name, 1, ["batch", n]) for name, n in (("x", 4), ("y", columns)))
    weight = numpy_helper.from_array(np.full((4, columns), scale, np.float32), "w")
    graph = helper.make_graph(nodes, "scaled", [x], [y], [weight])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8, producer_name="test")


def content(way, scale, tmp_path, columns=8):
    """The file that holds the weights, and its bytes. The model itself is there afterwards."""
    (scratch := tmp_path / f"scratch{scale}").mkdir(exist_ok=True)
    if way in ("hyb", "trusted"):
        hy.compile(hy.onnx.load(model(scale, columns).SerializeToString())).save(scratch / "m.hyb")
        return tmp_path / "m.hyb", (scratch / "m.hyb").read_bytes()
    if way != "external":
        return tmp_path / "m.onnx", model(scale, columns).SerializeToString()
    (scratch / "data").unlink(missing_ok=True)
    onnx.save(model(scale, columns), scratch / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    if not (tmp_path / "m.onnx").exists():
        (tmp_path / "m.onnx").write_bytes((scratch / "m.onnx").read_bytes())
    return tmp_path / "data", (scratch / "data").read_bytes()


def write(way, scale, tmp_path, columns=8):
    path, data = content(way, scale, tmp_path, columns)
    path.write_bytes(data)
    return path


def start(way, tmp_path, **options):
    if way == "session":
        return hy.onnxruntime.InferenceSession(tmp_path / "m.onnx")._route.program
    if way in ("hyb", "trusted"):
        return hy.Program.load(tmp_path / "m.hyb", trust=way == "trusted", **options)
    return hy.compile(hy.onnx.load(tmp_path / "m.onnx"), **options)


def scale_of(program):
    (scale,) = set((program(X) / X.sum(1, keepdims=True)).ravel().round(3).tolist())
    return scale


def was_kept(program):
    return isinstance(program._source, kept_programs.LateGraph)


def whole_entries(folder):
    return [path for path in folder.glob("*") if path.suffix in (".model", ".program")]


each_way = pytest.mark.parametrize("way", ["onnx", "external", "session", "hyb", "trusted"])


@each_way
def test_a_file_that_changes_only_in_its_bytes_is_compiled_again(way, tmp_path, folder):
    path, sizes = write(way, 2, tmp_path), set()
    dates = path.stat()
    for scale in (2, 3, 2):
        with path.open("r+b") as stream:
            sizes.add(stream.write(content(way, scale, tmp_path)[1]))
        os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
        first, second = start(way, tmp_path), start(way, tmp_path)
        assert (was_kept(first), was_kept(second), scale_of(first), scale_of(second)) == (False, True, scale, scale)
    assert len(sizes) == 1
    assert len(whole_entries(folder)) <= 3, "a new version takes the old one's place"


@each_way
def test_a_kept_program_outlives_its_file_and_the_cache(way, tmp_path, folder):
    path = write(way, 2, tmp_path, columns=1 << 16)
    fresh, kept = start(way, tmp_path), start(way, tmp_path)
    path.write_bytes(b"")
    for entry in whole_entries(folder) if sys.platform != "win32" else ():
        entry.unlink()
    assert was_kept(kept) and scale_of(kept) == 2
    assert (kept.inputs, kept.outputs, repr(kept)) == (fresh.inputs, fresh.outputs, repr(fresh))
    kept.save(tmp_path / "again.hyb", targets=[])
    assert scale_of(hy.Program.load(tmp_path / "again.hyb")) == scale_of(pickle.loads(pickle.dumps(kept))) == 2


def test_a_file_that_changes_between_loading_and_compiling_is_not_kept(tmp_path):
    write("onnx", 2, tmp_path)
    for is_warm in (False, True):
        graph = hy.onnx.load(tmp_path / "m.onnx")
        write("onnx", 3, tmp_path)
        assert scale_of(program := hy.compile(graph)) == 2 and was_kept(program) == is_warm
        assert scale_of(hy.compile(graph, threads=3)) == 2
        assert scale_of(start("onnx", tmp_path)) == 3
        write("onnx", 2, tmp_path)
        start("onnx", tmp_path)


@pytest.mark.parametrize("way", ["onnx", "external"])
def test_a_session_never_compiles_a_later_program_from_other_weights(way, tmp_path):
    dates = (path := write(way, 2, tmp_path)).stat()
    sessions = [hy.onnxruntime.InferenceSession(tmp_path / "m.onnx") for _ in range(2)]
    with sessions[1]._model.opened() as unchanged:
        assert unchanged.about.producer == sessions[1].get_modelmeta().producer_name == "test"
    write(way, 3, tmp_path)
    os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    for session in sessions:
        assert session.run(None, {"x": X})[0][0, 0] == 12
        with pytest.raises(hy.onnxruntime.Fail, match="has changed since"):
            session._model.opened()


def test_a_file_that_changes_between_its_digest_and_its_reading_finds_no_program(tmp_path, folder, monkeypatch):
    write("onnx", 2, tmp_path)
    start("onnx", tmp_path)
    next(folder.glob("*.model")).unlink()
    note = Original.note
    monkeypatch.setattr(Original, "note", lambda *given: note(*given) or write("onnx", 3, tmp_path))
    program = start("onnx", tmp_path)
    assert scale_of(program) == scale_of(hy.compile(program._graph)) == 3


def test_a_program_is_kept_under_its_own_thread_count(tmp_path, monkeypatch):
    write("hyb", 2, tmp_path)
    monkeypatch.setattr(loading, "_later", (waiting := []).append)
    monkeypatch.setattr(host, "_chosen_threads", 3)
    start("trusted", tmp_path)
    hy.set_num_threads(1)
    waiting.pop()()
    assert start("trusted", tmp_path).threads == 1 and was_kept(start("trusted", tmp_path, threads=3))


def test_a_late_graph_is_a_graph(tmp_path):
    write("onnx", 2, tmp_path)
    hy.compile(first := hy.onnx.load(tmp_path / "m.onnx"))
    uses = (lambda x: x, copy.copy, copy.deepcopy, dataclasses.replace, lambda x: pickle.loads(pickle.dumps(x)))
    for use in uses:
        late = hy.onnx.load(tmp_path / "m.onnx")
        assert isinstance(late, hy.Graph) and type(late) is not hy.Graph
        assert repr(used := use(late)) == repr(use(first)) and type(used) is hy.Graph
    late = hy.onnx.load(tmp_path / "m.onnx")
    assert hy.compile(lambda x: x * len(late.nodes), X)(X).max() == X.max() * len(first.nodes)


def test_each_setting_has_its_own_program(tmp_path):
    write("onnx", 2, tmp_path)
    for _ in range(2):
        assert start("onnx", tmp_path, threads=3).threads == 3
        assert start("onnx", tmp_path, isa="generic").isa == "generic"
        assert start("onnx", tmp_path, precision="bfloat16").precision == "bfloat16"
        assert hy.compile(hy.onnx.load(tmp_path / "m.onnx", sizes={"batch": 2})).inputs[0].shape == (2, 4)
        with pytest.raises(hy.ArgumentError, match="no dimension 'rows'"):
            hy.onnx.load(tmp_path / "m.onnx", sizes={"rows": 2})


def test_a_random_model_draws_anew_unless_it_has_a_seed(tmp_path):
    onnx.save(model(1, noisy=True), path := tmp_path / "m.onnx")
    draws = [hy.compile(hy.onnx.load(path, seed=seed))(X).tobytes() for seed in (None, None, 1, 1, 2)]
    assert len(set(draws)) == 4 and draws[2] == draws[3]


def test_code_from_a_file_never_serves_a_load_without_trust(tmp_path):
    write("hyb", 2, tmp_path)
    assert isinstance(start("trusted", tmp_path)._executable, LinkedExecutable)
    assert not isinstance(start("hyb", tmp_path)._executable, LinkedExecutable)


def test_a_model_from_memory_stays_off_the_disk(tmp_path, folder):
    hy.compile(hy.onnx.load(model(2)))
    hy.onnxruntime.InferenceSession(data := model(2).SerializeToString())
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("model"), "wb", buffering=0) as stream:
            stream.write(data)
            assert scale_of(hy.compile(hy.onnx.load(f"/proc/self/fd/{stream.fileno()}"))) == 2
    assert not whole_entries(folder)


def test_a_file_outside_the_models_folder_is_not_copied(tmp_path, folder):
    (tmp_path / "secret").write_bytes(b"not for the cache")
    proto = model(2)
    unused = proto.graph.initializer.add(name="unused", data_type=2, dims=[4], data_location=1)
    unused.external_data.add(key="location", value="../secret")
    (path := tmp_path / "inner" / "m.onnx").parent.mkdir()
    path.write_bytes(proto.SerializeToString())
    hy.compile(hy.onnx.load(path))
    assert whole_entries(folder) and not any(b"not for the" in each.read_bytes() for each in whole_entries(folder))


DAMAGES = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "early bit": lambda data: data[:70] + bytes([data[70] ^ 1]) + data[71:] if len(data) > 70 else b"",
    "late bit": lambda data: data[:-26] + bytes([data[-26] ^ 1]) + data[-25:],
    "endless note": lambda data: data[:-24] + b"\xff" * 8 + data[-16:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_made_again(damage, tmp_path, folder):
    write("onnx", 2, tmp_path)
    start("onnx", tmp_path)
    for entry in whole_entries(folder):
        entry.write_bytes(DAMAGES[damage](entry.read_bytes()))
        assert scale_of(program := start("onnx", tmp_path)) == scale_of(hy.compile(program._graph)) == 2
        start("onnx", tmp_path)
        assert was_kept(start("onnx", tmp_path))


@posix
def test_entries_are_private_and_none_that_others_could_write_is_used(tmp_path, folder):
    write("onnx", 2, tmp_path)
    start("onnx", tmp_path)
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
    (tmp_path / "bystander").write_text("unchanged")
    for entry in whole_entries(folder):
        entry.chmod(0o666)
    assert not was_kept(start("onnx", tmp_path))
    for entry in whole_entries(folder):
        entry.unlink()
        entry.symlink_to(tmp_path / "bystander")
    assert not was_kept(start("onnx", tmp_path)) and was_kept(start("onnx", tmp_path))
    assert (tmp_path / "bystander").read_text() == "unchanged"


def test_the_entries_that_were_used_longest_ago_make_room(tmp_path, folder, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_BYTES", str(limit := 3 << 20))
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(limit))
    paths = [tmp_path / f"{number}.onnx" for number in range(4)]
    for number, path in enumerate(paths):
        onnx.save(model(number, columns=1 << 15), path)
        hy.compile(hy.onnx.load(path))
        for entry in folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        assert was_kept(hy.compile(hy.onnx.load(paths[0])))
        assert sum(status.st_size for _, status in cache.entries()) <= limit
    assert was_kept(hy.compile(hy.onnx.load(paths[3]))) and not was_kept(hy.compile(hy.onnx.load(paths[1])))
    assert (folder / "notes.txt").exists()


def test_a_limit_of_nothing_turns_the_cache_off(tmp_path, folder, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_BYTES", "0")
    write("onnx", 2, tmp_path)
    assert scale_of(start("onnx", tmp_path)) == 2 and not folder.exists()
    monkeypatch.setenv("HYBRID_CACHE_BYTES", "4G")
    with pytest.raises(hy.ArgumentError, match="HYBRID_CACHE_BYTES: expected a count of bytes, got '4G'"):
        start("onnx", tmp_path)


@posix
def test_loads_that_race_with_each_other_and_with_a_writer_leave_nothing_wrong(tmp_path):
    path, seen = write("onnx", 2, tmp_path), []

    def load_and_replace(own):
        for _ in range(6):
            seen.append(scale_of(start("onnx", tmp_path)))
            (draft := tmp_path / f"draft{own}").write_bytes(model(own).SerializeToString())
            draft.replace(path)

    threads = [threading.Thread(target=load_and_replace, args=[scale]) for scale in (2, 3, 4)]
    for act in ("start", "join"):
        for thread in threads:
            getattr(thread, act)()
    assert len(seen) == 18 and set(seen) <= {2, 3, 4}
    last = float(numpy_helper.to_array(onnx.load(path).graph.initializer[0]).max())
    assert scale_of(start("onnx", tmp_path)) == scale_of(start("onnx", tmp_path)) == last


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="it needs Linux's huge pages")
def test_weights_move_into_huge_pages_while_calls_run(tmp_path, folder, monkeypatch):
    write("onnx", 2, tmp_path, columns=1 << 19)
    start("onnx", tmp_path)
    mover = mock.Mock()
    monkeypatch.setattr(huge_pages.threading, "Timer", mover)
    monkeypatch.setattr(huge_pages, "_would_gain", lambda block: True)
    program = start("onnx", tmp_path)
    block = program._executable.runner.linked.blocks[0]

    def mapped_bytes():
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(".program")]
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines if str(folder) in line]
        return sum(end - start for start, end in spans)

    assert mapped_bytes() >= block.nbytes
    _, work, arguments = mover.call_args.args
    (mover := threading.Thread(target=work, args=arguments)).start()
    while mover.is_alive():
        assert program(X)[1, -1] == 44
    assert scale_of(program) == 2 and mapped_bytes() < block.nbytes / 2


STARTS = """
import sys, numpy as np, hybrid as hy
from hybrid.cli import main
x = np.ones((1, 4), np.float32)
np.save("x.npy", x)
assert hy.compile(hy.onnx.load("m.onnx"))(x)[0, 0] == 8
assert hy.onnxruntime.InferenceSession("m.onnx").run(None, {"x": x})[0][0, 0] == 8
assert hy.Program.load("m.hyb")(x)[0, 0] == hy.Program.load("m.hyb", trust=True)(x)[0, 0] == 8
assert main(["run", "m.onnx", "x.npy", "-o", "y.npy"]) == main(["run", "m.hyb", "x.npy"]) == 0
print(*sys.modules)
"""


@pytest.mark.slow
def test_a_second_process_loads_neither_the_compiler_nor_tensors(tmp_path):
    write("onnx", 2, tmp_path)
    write("hyb", 2, tmp_path)
    heavy = {"llvmlite.binding", "hybrid.onnx.importer", "hybrid.ir.passes.lowering", "hybrid.tensors"}
    command = [sys.executable, "-c", STARTS]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "HYBRID_CACHE_DIR": str(tmp_path / "empty")}
    first, second = (
        set(subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()) for _ in "12"
    )
    assert heavy <= first and not heavy & second and "onnx" not in second
