"""What the header promises: errors, weights, memory, threads and processors."""

import re
from pathlib import Path

import numpy as np
import pytest
from c_programs import NATIVE, SOURCES, STRICT, Machine, on_each_machine, succeed, tool
from compiling import assert_same
from onnx_helpers import from_text, noise

import plait
from plait.backends.cpu.library.interface import MEANINGS, Status
from plait.cli import main
from plait.kernel.target import standard_on_host

WEIGHT = np.arange(6, dtype=np.float32).reshape(3, 2)
X = {"x": noise(40, 64)}


def linear(weight=WEIGHT):
    return plait.trace(lambda x: x @ weight, x=plait.spec("float32", "batch", len(weight)), outputs=["y"])


def attention():
    """It needs an arena, and is large enough for threads."""
    return plait.trace(
        lambda x: plait.nn.softmax((x @ noise(64, 64)) @ x.mT, -1) @ x, x=plait.spec("float32", "length", 64)
    )


def selection():
    return plait.trace(lambda x: plait.sort(x[x > 0]), x=plait.spec("float32", "length", 64))


@on_each_machine
def test_descriptions_and_bad_arguments(tmp_path, machine):
    library, _ = machine.export(linear(), tmp_path / "model.o", threads=2)
    succeed(machine.build(tmp_path, SOURCES / "arguments.c", library))


@on_each_machine
def test_a_failure_names_its_node_and_spoils_no_later_run(tmp_path, machine):
    proto = from_text("""
        g (float[n] x, float[m] other, int64 index, int64[1] count) => (y, picked, filled) {
            [sum] y = Concat<axis=0>(x, x)
            shape = Constant<value=int64[2] {-1, 3}>()
            [rows] grid = Reshape(other, shape)
            [lookup] picked = Gather(grid, index)
            [fill] filled = ConstantOfShape(count)
        }""")
    good = [noise(2), noise(6), np.int64(1), np.int64([4])]
    bad = [[*good[:i], x, *good[i + 1 :]] for i, x in ((1, noise(7)), (2, np.int64(2)), (3, np.int64([-4])))]
    *failures, last = machine.runner(tmp_path, plait.load(proto)).runs(*bad, good)
    assert [run.status for run in failures] == [Status.BAD_SIZE, Status.BAD_INDEX, Status.BAD_SIZE]
    assert [re.findall('in node "(.*?)"', run.message) for run in failures] == [["rows"], ["lookup"], ["fill"]]
    assert (last.status, last.message) == (Status.OK, "no error")
    assert_same(last.outputs, [np.tile(noise(2), 2), noise(6)[3:], np.zeros(4, np.float32)], exact=True)


def test_a_size_too_great_for_memory_is_an_error(tmp_path):
    proto = from_text("g (int64[2] shape) => (y) { y = ConstantOfShape(shape) }")
    huge, small = NATIVE.runner(tmp_path, plait.load(proto)).runs([np.int64([2**40, 2**40])], [np.int64([1, 2])])
    assert (huge.status, small.status) == (Status.NO_MEMORY, Status.OK)


@on_each_machine
def test_only_the_right_file_of_weights_is_taken(tmp_path, machine):
    runner, path = machine.runner(tmp_path, linear(), embed_weights=False), tmp_path / "model.weights"
    *_, other = machine.export(linear(WEIGHT + 1), tmp_path / "other.o", embed_weights=False)
    given, content = [np.float32([[1, 0, 2]])], path.read_bytes()
    assert runner.outputs(given, flags=["-w", path])[0][0].tolist() == [[8, 11]]
    assert other.stat().st_size == len(content)
    for name, damaged in {"cut": content[:-1], "long": content + b"\0", "empty": b""}.items():
        (tmp_path / name).write_bytes(damaged)
    wrong = [other, tmp_path, *(tmp_path / name for name in ("cut", "long", "empty", "missing"))]
    for flags in [[], *(["-w", file] for file in wrong)]:
        assert runner.refusal(given, flags) == (Status.BAD_WEIGHTS, MEANINGS[Status.BAD_WEIGHTS])


@on_each_machine
@pytest.mark.parametrize("threads", [1, 3])
def test_an_arena_of_the_exact_size_serves_without_allocating(tmp_path, machine, threads):
    runner = machine.runner(tmp_path, model := attention(), threads=threads, more=[SOURCES / "counting.c"])
    feeds = [X, {"x": noise(3, 64)}, {"x": noise(300, 64)}]
    for run, given in zip(runner.runs(*feeds, flags=["-g", "-e", 0]), feeds, strict=True):
        assert (run.allocations, run.arena_used) == (0, run.arena_bytes)
        assert_same(run.outputs, list(model.interpret(given).values()), roundings=256)
    (short,) = runner.runs(X, flags=["-g", "-e", 1])
    assert (short.status, short.allocations, short.arena_used) == (Status.NO_MEMORY, 0, short.arena_bytes)
    assert short.message == MEANINGS[Status.NO_MEMORY]
    # Without an arena, only a run that is larger than all before it allocates.
    assert [run.allocations > 0 for run in runner.runs(*feeds, *feeds)] == [True, False, True, False, False, False]


def test_an_arena_for_sizes_that_depend_on_data_is_found_by_trying(tmp_path):
    runner = NATIVE.runner(tmp_path, selection())
    (roomy,) = runner.runs(X, flags=["-a", 1 << 20])
    assert roomy.arena_bytes == -1
    assert_same(*runner.outputs(X, flags=["-g", "-a", roomy.arena_used]), [np.sort(X["x"][X["x"] > 0])], exact=True)
    short, fewer = runner.runs(X, {"x": -abs(X["x"])}, flags=["-g", "-a", roomy.arena_used - 1])
    assert (short.status, fewer.status) == (Status.NO_MEMORY, Status.OK)


def threaded(folder, machine, **options):
    model = plait.trace(lambda x: x @ np.ones((256, 256), np.float32), x=plait.spec("float32", 24, 256))
    library, _, weights = machine.export(model, folder / "libmodel.so", threads=3, embed_weights=False, **options)
    return [*machine.build(folder, SOURCES / "threads.c", flags=["-ldl"]), library, weights]


@on_each_machine
def test_workers_end_with_their_context_so_the_library_can_be_unloaded(tmp_path, machine):
    succeed(threaded(tmp_path, machine))


@pytest.mark.skipif("x86-64-v3" not in standard_on_host(), reason="needs AVX2, the most that valgrind has")
@pytest.mark.parametrize("make", [attention, selection])
def test_clean_under_valgrind(tmp_path, make):
    runner = NATIVE.runner(tmp_path, model := make(), target="x86-64-v3", threads=2, embed_weights=False)
    feeds = [{"x": noise(length, 64)} for length in (5, 43)]
    found = runner.under_valgrind().outputs(*feeds, flags=["-w", tmp_path / "model.weights"])
    assert_same(found[1], list(model.interpret(feeds[1]).values()), roundings=256)


@pytest.mark.parametrize("suffix", [".o", ".a", ".so"])
def test_two_models_in_one_cpp_program(tmp_path, suffix):
    libraries = []
    for name, scale in (("first", 2), ("second", 5)):
        model = plait.trace(lambda x, scale=scale: x @ np.diag(np.float32([1, scale, -1])), x=noise(3))
        libraries.append(NATIVE.export(model, tmp_path / f"lib{name}{suffix}", threads=2)[0])
    files = [SOURCES / "two.cpp", *libraries, f"-Wl,-rpath,{tmp_path}", "-lm", "-pthread"]
    succeed([tool("g++", "g++"), *STRICT, "-I", tmp_path, "-o", tmp_path / "two", *files])
    assert succeed([tmp_path / "two"]) == b"1 20 3"


@on_each_machine
@pytest.mark.parametrize("threads", [1, 2])
def test_symbols_and_dependencies(tmp_path, machine, threads):
    model = plait.trace(lambda x: plait.sin(x @ noise(64, 64)).astype("float16"), x=plait.spec("float32", "n", 64))
    library, header = machine.export(model, tmp_path / "libmodel.so", threads=threads)
    listing = succeed([tool("readelf", "binutils"), "--wide", "--dynamic", "--dyn-syms", library]).decode()
    assert set(re.findall(r"NEEDED.*\[lib(\w+)\.", listing)) <= {"c", "m", "pthread"}
    symbols = re.findall(r" GLOBAL +DEFAULT +(\w+) (\S+)", listing)
    undefined = [name for section, name in symbols if section == "UND"]
    assert undefined and all("@GLIBC" in name for name in undefined)
    assert any(name.startswith("pthread") for name in undefined) == (threads > 1)
    declared = set(re.findall(r"(model_\w+)\(", header.read_text()))
    assert {name for section, name in symbols if section != "UND"} == declared


#: For each target, qemu's models of a processor that lacks something, and of one that has it all if qemu does.
PROCESSORS = {
    "x86-64": ([], "qemu64"),
    "x86-64-v2": (["qemu64", "Nehalem,-popcnt"], "Nehalem"),
    "x86-64-v3": (["SandyBridge", *(f"Haswell,-{name}" for name in ("fma", "bmi2", "abm", "xsave"))], "Haswell"),
    "x86-64-v3+vnni": (["Haswell"], None),
    "x86-64-v4": (["qemu64", "Haswell"], None),
    "x86-64-v4+vnni": (["Haswell"], None),
    "aarch64": ([], "cortex-a53"),
    "aarch64+dotprod": (["cortex-a53"], "cortex-a76"),
    "aarch64+i8mm": (["cortex-a53", "cortex-a76"], "max"),
    "aarch64+bf16": (["cortex-a76"], "max"),
}  # fmt: skip


@pytest.mark.parametrize("target", PROCESSORS)
def test_a_processor_that_lacks_instructions_is_refused(tmp_path, target):
    family, (lacking, enough) = "aarch64" if target.startswith("aarch64") else "x86_64", PROCESSORS[target]
    given = [np.full((5, 8), 200, np.uint8), np.full((8, 9), -3, np.int8)]
    model = plait.trace(lambda a, b: (a.astype("int32") @ b.astype("int32")) * 0.5, a=given[0], b=given[1])
    runner = Machine(family).runner(tmp_path, model, target=target)

    def on(cpu):
        return runner._replace(command=[*Machine(family, cpu).launcher, runner.command[-1]])

    for cpu in lacking:
        assert on(cpu).refusal(given) == (Status.BAD_CPU, MEANINGS[Status.BAD_CPU]), cpu
    if enough:
        assert on(enough).outputs(given)[0][0].tolist() == [[-2400] * 9] * 5


def test_names_stay_text(tmp_path):
    names = [
        'a"b',
        "a*/ #error",
        "a/*",
        "a\n#error\r",
        "a??/",
        "a???/\n",
        "a\\",
        "",
        "a\0b",
        "$name %s",
        "é\u202e",
        "A",
    ]
    model = plait.trace(
        lambda *tensors: [-x for x in tensors], outputs=names, **{name: plait.spec("int8", name) for name in names}
    )
    library, header = NATIVE.export(model, tmp_path / "model.o")
    assert re.fullmatch("[ -~\n]*", header.read_text())
    for kind in ("SIZE", "INPUT", "OUTPUT"):
        macros = dict(re.findall(rf"^#define (MODEL_{kind}_\w+) (\d+)", header.read_text(), re.MULTILINE))
        assert list(macros.values()) == list(map(str, range(len(names))))
    (tmp_path / "names.c").write_text("""
        #include <stdio.h>
        #include "model.h"
        int main(void) {
            for (int i = 0; i < MODEL_INPUTS; i++)
                printf("%s|%s|%s|", model_size_name(i), model_input_name(i), model_output_name(i));
        }""")
    # A strict standard turns trigraphs on.
    printed = succeed(NATIVE.build(tmp_path, tmp_path / "names.c", library, flags=["-std=c99"])).decode()
    assert printed == "".join(f"{name}|" * 3 for name in names).replace("\0", r"\x00")
    succeed([tool("g++", "g++"), *STRICT, "-std=c++11", "-fsyntax-only", "-x", "c++", header])


def test_the_manual_s_example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "deploying.md").read_text()
    source, session = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("c", "console"))
    export, build, run = (line.split() for line in re.findall(r"^\$ (.*)", session, re.MULTILINE))
    monkeypatch.chdir(tmp_path)
    linear().save("model.onnx")
    Path("main.c").write_text(source)
    tool(build[0], "gcc")
    assert main(export[1:]) == 0
    succeed([*build, *STRICT])
    assert session.endswith("\n" + succeed(run).decode())
