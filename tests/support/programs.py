"""Random Python programs. Under any transform, each gives what plain Python does, or a `plait.Error`.

A program is a function `f(x, s, n)` with modules, containers, closures and globals that it reads and changes, and
a `between(i)` that changes them from outside. It is called a few times, plainly and transformed. The plain version has
loops in place of `scan`, `vmap` and `cond`, and finite differences in place of `grad`.
"""

import argparse
import collections
import contextlib
import logging
import os
import random
import sys
import textwrap
import traceback
from types import SimpleNamespace
from unittest import mock

import numpy as np

import plait
from plait.backends.cpu.backend import Cpu
from plait.ops.interpreter import interpret

CALLS, WIDTH, STEP = 4, 3, 1e-6
PRELUDE = """
import collections, dataclasses, math, types
import numpy as np, plait
from plait import nn

@dataclasses.dataclass
class Config:
    scale: float = 0.7
    depth: int = 1

class Net(nn.Module):
    gain = 1.5

    def __init__(self):
        self.layer = nn.Linear(3, 3, dtype="float64")
        self.config, self.table, self.count = Config(), np.array([0.1, 0.2, 0.3]), 0
        self.h, self.pair, self.seen = None, (plait.zeros(3, "float64"), 1), []
        self.total = plait.Variable(np.zeros(3))

    def forward(self, x):
        return self.layer(x) * self.config.scale * self.gain + self.table

    def recur(self, x):
        self.h = x if self.h is None else plait.tanh(self.h + x)
        return self.h

    def tick(self, x):
        self.count += 1
        return x * (0.5 if self.count > 2 else self.count)

    def stash(self, x):
        self.last = plait.sin(x)
        return self.last * x

RATE, OFFSET = 0.3, np.array([0.5, -0.2, 0.1])
plait.random.seed(1)
net, drop, numbers = Net(), nn.Dropout(0.4), np.random.default_rng(5)
options, order, log = {"rate": 0.9, "mode": "a"}, collections.deque([1.0, 2.0]), []
box = types.SimpleNamespace(weight=plait.asarray([1.0, 0.5, 2.0], "float64"), act=plait.tanh)

def closures():
    steps, running = 0, plait.zeros(3, "float64")
    def counted(x):
        nonlocal steps
        steps += 1
        return x / steps
    def averaged(x):
        nonlocal running
        running = 0.5 * running + x
        return running
    return counted, averaged

counted, averaged = closures()
"""
#: Each changes the vector `h`.
PURE = """
h = plait.tanh(h) + x
h = h * s + n
h = h / (1 + s * s) * (n % 3 + 1)
h = h * (1 / n) + (n**2 // 3 - n) * 0.1
h = h * (n * n * n * 1e-30) + h
h = h * 2 if isinstance(s, float) else h
h = h + 1 if type(n) is int else h
h = h * 3 if s > 0.25 else h - s
h = h * min(s, 0.3) + math.sqrt(s) + np.exp(s)
h = sum(h * 0.1 * i for i in range(n % 3 + 1)) + h
h = plait.where(h > 0, plait.sqrt(h), h)
h = plait.where(h > 0.1, plait.log(h) * x, 0.5)
h = h / (1 + plait.linalg.vector_norm(h))
h = plait.asarray(h).at[n % 3].add(x[0])
h = np.sin(h) + np.sum(h**2) * 0.1
h = np.dot(np.outer(h, x), OFFSET) + np.maximum(h, 0.2)
h = OFFSET * h + np.cumsum(x, 0)
log.append(n)
h = h * RATE + OFFSET
h = h * options["rate"] if options["mode"] == "a" else h + order[0] * len(order)
h = box.act(h * box.weight)
h = net(h)
h = net.layer(h) + net.layer.weight[0]
h = net.stash(h)
h = drop(h)
""".strip().splitlines()
#: These need the elements.
READING = """
h = h * np.cbrt(x[0] * x[0] + 1)
h = h * float(h[0])
h = h + np.asarray(h) * 0.5
h = h + math.sin(x[1])
h = h * 2 if h[0] > 0 else h
log.append(h.sum().item())
""".strip().splitlines()
STATEFUL = """
h = net.recur(h)
h = net.tick(h)
h = counted(h)
h = averaged(h)
net.total += h; h = h + net.total
net.pair = net.pair[0] + h, net.pair[1] + 1; h = net.pair[0] / net.pair[1]
net.seen.append(h); h = h + net.seen[0]
options["rate"] *= 0.9; h = h * options["rate"]
order.rotate(); h = h * order[0]
net.table[0] += 0.1; h = h + net.table
box.weight = box.weight * 0.9 + h * 0.1; h = h * box.weight
net.layer.bias = net.layer.bias + h * 0.1; h = net(h)
net.config.scale += 0.1; h = net(h)
drop.train(not drop.training); h = drop(h)
h = h + numbers.normal()
""".strip().splitlines()
#: Each calls the function `{g}` of a vector.
NESTED = """
h = T.jit({g})(h)
h = T.checkpoint({g})(h)
h = T.vmap({g})(plait.stack([h, x])).mean(0)
h = T.scan(lambda c, row: ({g}(c + row), None), h, plait.stack([h, x]))[0]
h = T.cond(h[0] > 0, {g}, lambda h: h * 2, h)
h = plait.grad(lambda h: ({g}(h) * x).sum())(h) + h
h = plait.add(*plait.jvp({g}, (h,), (x,)))
""".strip().splitlines()
CHANGES = """
global RATE; RATE += 0.1
OFFSET[i % 3] += 0.3
options["rate"] = 0.5 + i
options["mode"] = "ab"[i % 2]
order.append(0.5)
box.weight = box.weight + 0.25
box.act = [plait.sin, plait.tanh][i % 2]
net.config.scale = 0.2 * i
net.config = Config(1.1 + i)
net.table[1] = i
Net.gain = 0.5 * i
net.layer.weight = plait.asarray(np.eye(3) * i)
net.layer.bias.value = np.ones(3) * i
net.layer = nn.Linear(3, 3, dtype="float64")
net.h, net.count = None, 0
drop.train(i % 2)
""".strip().splitlines()


def source_of(seed):
    choices, functions = random.Random(seed), []

    def body(depth):
        lines = []
        for _ in range(choices.randint(1, 3 - depth // 2)):
            kind = choices.choices([PURE, READING, STATEFUL, NESTED], [12, 1, 3, 4 * (depth < 2)])[0]
            if kind is NESTED:
                functions.append(name := f"g{len(functions)}")
                lines += [f"def {name}(h):", *indented([*body(depth + 1), "return h"])]
                lines.append(choices.choice(kind).format(g=name))
            else:
                lines.append(choices.choice(kind))
        return lines

    function = ["def f(x, s, n):", *indented(["h = x", *body(0), "return h"])]
    changes = choices.sample(CHANGES, choices.randint(0, 3))
    return "\n".join([*function, "def between(i):", *indented([*changes, "pass"])])


def indented(lines):
    return ["    " + line for line in lines]


def _loop(function):
    return lambda rows: plait.stack([function(row) for row in rows])


def _scan(function, carry, rows):
    for row in rows:
        carry, _ = function(carry, row)
    return carry, None


PLAIN = SimpleNamespace(
    jit=lambda f: f, checkpoint=lambda f: f, vmap=_loop, scan=_scan, cond=lambda p, a, b, x: a(x) if p else b(x)
)
MODES = [(), ("jit",), ("jit",), ("vmap",), ("grad",), ("jit", "grad"), ("jit", "vmap"), ("vmap", "grad")]
_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


def instance(code, transforms):
    names = {"__name__": "program", "T": transforms}
    exec(_PRELUDE, names)
    exec(code, names)
    return SimpleNamespace(**names)


def calls_of(seed, is_batched):
    numbers = np.random.default_rng(seed)
    is_varied = numbers.random() < 0.7
    return [
        (
            numbers.standard_normal((numbers.integers(1, 4) if is_batched else 1, WIDTH)),
            0.1 * (1 + i * is_varied),
            1 + i * is_varied if numbers.random() < 0.9 else 2**22,
        )
        for i in range(CALLS)
    ]


def plainly(code, calls, moved=None, by=0):
    """The result for each row of each call, with the row `moved` a little changed."""
    program, results = instance(code, PLAIN), []
    for i, (rows, s, n) in enumerate(calls[: moved and moved[0] + 1]):
        given = (plait.asarray(row + by * (moved == (i, j))) for j, row in enumerate(rows))
        results.append(np.array([np.asarray(program.f(row, s, n)) for row in given]))
        program.between(i)
    return results


def transformed(code, calls, mode):
    """Yields the results call by call, so that those before a refusal are checked too."""
    program = instance(code, plait)
    f = program.f
    function = plait.grad(lambda x, s, n: f(x, s, n).sum()) if "grad" in mode else f
    function = plait.vmap(function, (0, None, None)) if "vmap" in mode else function
    function = plait.jit(function, threads=1) if "jit" in mode else function
    for i, (rows, s, n) in enumerate(calls):
        yield np.asarray(function(plait.asarray(rows if "vmap" in mode else rows[0]), s, n)).reshape(rows.shape)
        program.between(i)


def check_seed(seed):
    """Returns "agreed" or "refused". A program on which plain Python fails, or overflows, is "unusable"."""
    code, mode = compile(source_of(seed), f"<program {seed}>", "exec"), MODES[seed % len(MODES)]
    calls = calls_of(seed, "vmap" in mode)
    try:
        wanted = plainly(code, calls)
    except plait.Error:
        return "refused"
    if not np.isfinite(np.concatenate(wanted)).all():
        return "unusable"
    results = []
    with contextlib.suppress(plait.Error):
        results.extend(transformed(code, calls, mode))
    for i, found in enumerate(results):
        if "grad" in mode:
            _check_slope(code, calls, (i, len(found) - 1), found[-1], np.abs(wanted[i]).max())
        elif not np.allclose(found, wanted[i], rtol=1e-7, atol=1e-9 * np.abs(wanted[i]).max()):
            raise AssertionError(f"call {i} under {mode} gave {found}, not {wanted[i]}")
    may_refuse = any(line in source_of(seed) for line in READING + STATEFUL)
    assert len(results) == CALLS or may_refuse, f"call {len(results)} under {mode} was refused without cause"
    return "agreed" if len(results) == CALLS else "refused"


def _check_slope(code, calls, row, gradient, scale):
    """Along one direction. Where two steps disagree, or rounding swallows one, there is nothing to judge by."""
    direction = np.array([0.6, -0.3, 0.74])

    def difference(step):
        above, below = (plainly(code, calls, row, direction * side)[-1][row[1]].sum() for side in (step, -step))
        return (above - below) / (2 * step)

    found, wanted = gradient @ direction, difference(STEP)
    tolerance = 1e-5 * (np.abs(gradient).sum() + abs(wanted)) + 1e-8 * (scale + 1)
    is_step_lost = wanted == 0 and np.spacing(scale) > STEP
    if not (abs(found - wanted) <= tolerance or is_step_lost or abs(difference(STEP / 8) - wanted) > tolerance / 4):
        raise AssertionError(f"the slope at {row} is {found}, not {wanted}")


class _Interpreted:
    """Stands in for native code, of which the graph fuzzer takes care."""

    def __init__(self, graph, constants, updates, options):
        self._graph, self._constants = graph, constants

    def prepare(self, shapes):
        return None

    def run(self, prepared, inputs, into=None):
        given = iter(inputs)
        arrays = [self._constants[i] if i in self._constants else next(given) for i in range(len(self._graph.inputs))]
        outputs = [np.array(output) for output in interpret(self._graph, *arrays)]
        for position, memory in (into or {}).items():
            memory[...] = outputs[position]
        return outputs


def without_native_code():
    return mock.patch.object(Cpu, "compile", _Interpreted)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", default="0:20000", metavar="A:B")
    parser.add_argument(
        "--native", type=int, default=1, metavar="N", help="compile one program in N; interpret the rest"
    )
    arguments, outcomes, failed = parser.parse_args(), collections.Counter(), []
    os.environ["PLAIT_CACHE_DIR"] = ""
    logging.disable(logging.WARNING)
    for seed in range(*map(int, arguments.seeds.split(":"))):
        try:
            with without_native_code() if seed // len(MODES) % arguments.native else contextlib.nullcontext():
                outcomes[check_seed(seed)] += 1
        except Exception:
            print(
                f"seed {seed}:\n{textwrap.indent(source_of(seed), '  ')}\n{traceback.format_exc(limit=-2)}", flush=True
            )
            failed.append(seed)
    print(f"{dict(outcomes)}; {len(failed)} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
