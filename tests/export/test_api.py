"""The C API: misuse, state, contexts and threads, and what can be wrong with a weights file."""

import shutil

import numpy as np
import pytest

import hybrid as hy
from tests.compiler.guarded import normal
from tests.emulators import found
from tests.export.support import HERE, SANITIZED, STRICT, Runner, execute, link, on_linux, through_example

pytestmark = on_linux
X = normal(2, 40)


class Counter(hy.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", hy.tensor(10))

    def forward(self, x):
        self.calls += 1
        y = x.flip(0) + self.calls
        return y, y[y[:, 1] > 0]


def turns(count, length):
    row = hy.arange(length)
    return hy.while_loop(lambda n: n < count, lambda n: (n + 1,), (0,))[0], row[:, None] + row


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("api"), normal(2, 300)
    counter = hy.compile(Counter(), x, dynamic=[{0: "rows"}])
    counter(x)
    counter.export(folder / "counter", isa="sse")
    hy.compile(turns, np.array(1), np.array(1)).export(folder / "turns", isa="generic", embed=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("language", ["c", "c++"])
def test_the_promises_of_the_header(two_models, language):
    found("g++", "g++")
    archives = "-Wl,--whole-archive", "counter/libcounter.a", "turns/libturns.a", "-Wl,--no-whole-archive"
    flags = [*SANITIZED, "-I.", "-x", language, HERE / "checks.c", "-x", "none", *archives, "-lstdc++"]
    done = execute(link(two_models, *flags), cwd=two_models)
    assert not done.stdout and all("AddressSanitizer failed to allocate" in x for x in done.stderr.splitlines())


@pytest.mark.slow
def test_it_links_into_a_shared_library_and_with_cmake(two_models, tmp_path):
    link(two_models, "-shared", "-Wl,--fatal-warnings,-z,text,-z,defs,-u,counter_open", "counter/libcounter.a")
    cmake = found("cmake", "cmake and make")
    for name in ("counter", "turns"):
        shutil.copytree(two_models / name, tmp_path / "a space" / name)
    lines = ["cmake_minimum_required(VERSION 3.15)", "project(app C)", "add_executable(app main.c)"]
    lines += [f"add_subdirectory({x})\ntarget_link_libraries(app PRIVATE hybrid::{x})" for x in ("counter", "turns")]
    (tmp_path / "a space" / "CMakeLists.txt").write_text("\n".join(lines))
    main = '#include "counter.h"\n#include "turns.h"\nint main(void) { return !counter_input(0) || !turns_input(1); }'
    (tmp_path / "a space" / "main.c").write_text(main)
    for folder, program, code in (("a space", "app", 0), ("a space/turns", "example", 2)):
        execute(cmake, "-B", "build", cwd=tmp_path / folder)
        execute(cmake, "--build", "build", cwd=tmp_path / folder)
        execute(f"build/{program}", cwd=tmp_path / folder, code=code)


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    """The program, and the example on its default export."""
    folder = tmp_path_factory.mktemp("layer")
    program = hy.compile(hy.nn.Linear(40, 70), X, dynamic=[{0: "batch"}])
    program.export(folder, name="layer")
    return program, link(folder, *STRICT, "-std=c99", "example.c", "liblayer.a")


def test_it_gives_the_bits_that_python_gives(layer):
    program, example = layer
    for x in (X, normal(500, 40), X[:0]):
        np.testing.assert_array_equal(through_example(example, x)[0], program(x), strict=True)


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[:5], "has 5 bytes, and should have"),
        (lambda content: content[:-1], "bytes, and should have"),
        (lambda content: content + bytes(64), "bytes, and should have"),
        (lambda content: b"PK" + content[2:], "was not written by hybrid export"),
        (lambda content: flipped(content, 8), "another version of the format"),
        (lambda content: flipped(content, 30), "another model"),
        (lambda content: (HERE.parent / "data" / "export-v1.weights").read_bytes(), "another model"),
        (lambda content: content[:64] + bytes(len(content) - 64), "is damaged"),
        (lambda content: content[:64] + content[128:] + content[64:128], "is damaged"),
    ],
)
def test_a_wrong_weights_file_is_refused(layer, damage, message):
    folder = layer[1].parent
    (folder / "wrong").write_bytes(damage((folder / "layer.weights").read_bytes()))
    said = through_example(layer[1], X, options=["--weights", "wrong"], code=1)
    assert "'wrong'" in said and message in said and "(status 5)" in said


@pytest.mark.parametrize("path", ["absent", ".", "/dev/null", ""])
def test_weights_that_are_no_file(layer, path):
    assert "(status 5)" in through_example(layer[1], X, options=["--weights", path], code=1)


@pytest.mark.slow
def test_one_changed_bit_anywhere_and_other_values_are_noticed(tmp_path):
    for name in ("first", "second"):
        hy.compile(hy.nn.Linear(40, 70), X).export(tmp_path / name, name="layer", isa="sse")
    example = link(tmp_path / "first", "example.c", "liblayer.a")
    assert "another model" in through_example(example, X, options=["--weights", "../second/layer.weights"], code=1)
    content = (weights := tmp_path / "first" / "layer.weights").read_bytes()
    for position in [*range(0, len(content), 331), len(content) - 1]:
        weights.write_bytes(flipped(content, position))
        assert "(status 5)" in through_example(example, X, code=1)


def test_a_thread_that_cannot_start_is_an_error(layer):
    limited = ["bash", "-c", 'ulimit -s 8192 -v 100000; exec "$@"', "-"]
    said = through_example(layer[1], X, options=["--threads", 200], before=limited, code=1)
    assert "of 200 threads (status 8)" in said


@pytest.mark.slow
def test_a_bool_that_is_neither_0_nor_1_is_refused(tmp_path):
    mask = np.ones(11, bool)
    masks = [mask, *((mask * np.where(np.arange(11) == n, 2, 1)).astype(np.uint8).view(bool) for n in (0, 7, 10))]
    results = Runner(tmp_path, [hy.compile(hy.sum, mask)]).run([(0, [each]) for each in masks])
    assert [each.status for each in results] == ["OK", *["BAD_TYPE"] * 3] and results[0].outputs == [11]


FOLLOWS_THE_CALLER = """#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <unistd.h>
#include "layer.h"
int sched_getcpu(void) { return 1; }
int sched_getaffinity(pid_t thread, size_t size, cpu_set_t *mask) {
    CPU_ZERO(mask);
    for (int cpu = 0; cpu < 3; cpu++) CPU_SET(cpu, mask);
    return 0;
}
int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t *mask) {
    return printf("%d ", *(const int *)mask) < 0;
}
int main(void) {
    layer_context *context;
    int status = layer_open("layer.weights", 2, &context, NULL);
    layer_close(context);
    return status;
}
"""


def test_a_worker_leaves_the_cpu_of_its_caller_and_gets_its_own_cpus_back(layer, tmp_path):
    folder = layer[1].parent
    (tmp_path / "main.c").write_text(FOLLOWS_THE_CALLER)
    masks = execute(link(tmp_path, f"-I{folder}", "main.c", folder / "liblayer.a"), cwd=folder).stdout.split()
    assert masks[:2] == ["5", "7"] and masks[-1] == "7"


IN_A_CONTAINER = """#define _GNU_SOURCE
#include <sched.h>
#include <string.h>
#include <unistd.h>
#include "layer.h"
int __real_open(const char *path, int flags);
int __wrap_open(const char *path, int flags) {
    return __real_open(strncmp(path, "/sys/fs/cgroup/", 15) ? path : path + 15, flags);
}
int sched_getaffinity(pid_t thread, size_t size, cpu_set_t *mask) {
    CPU_ZERO_S(size, mask);
    for (int cpu = 0; cpu < 6; cpu++) CPU_SET(cpu, mask);
    return 0;
}
int main(int count, char **arguments) {
    layer_context *context;
    layer_open(arguments[1], 0, &context, NULL);
    return (int)layer_threads(context);
}
"""


def test_the_default_thread_count_follows_a_containers_quota(layer, tmp_path):
    folder = layer[1].parent
    (tmp_path / "main.c").write_text(IN_A_CONTAINER)
    program = link(tmp_path, f"-I{folder}", "-Wl,--wrap=open", "main.c", folder / "liblayer.a")
    cases = [
        ({}, 6),
        ({"cpu.max": "max 100000"}, 6),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "900000 100000"}, 6),
        ({"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "50000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ]
    for number, (files, threads) in enumerate(cases):
        (tmp_path / str(number) / "cpu").mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / str(number) / name).write_text(f"{text}\n")
        execute(program, folder / "layer.weights", cwd=tmp_path / str(number), code=threads)
