"""Carries out a plan on a device. Sizes, checks, branches and loops are the host's; data stays where it is."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import cast

import numpy as np

from plait.backends import limits
from plait.backends.cuda.building import Image, is_entropy
from plait.backends.cuda.device import Device, DeviceArray, Launcher
from plait.backends.cuda.kernels.kernel import ALL_WELL, STATUS, Argument
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Node, TensorType, bare_symbols, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.lowering.planning import Slot, Stage, Step
from plait.ops import Complaint
from plait.ops.checks import BIND_SIZE, GREATEST_SIZE, bad_size
from plait.ops.control import COND
from plait.ops.dynamic_loops import DYNAMIC_WHILE, resized_axes
from plait.ops.gathering import bad_index
from plait.ops.interpreter import evaluate, resolved
from plait.ops.loops import SCAN, WHILE
from plait.ops.origins import originating


class Frame:
    """The state of one run at a time: an address for each word of the plan, the symbols, and the arena."""

    def __init__(self, device: Device, image: Image, launchers: Mapping[str, Launcher]) -> None:
        self._device, self._launches, self._launchers = device, image.launches, launchers
        self.words = [0] * image.plan.words
        self.symbols: dict[Symbol, Size] = {}
        self._arena: dict[Slot, DeviceArray] = {}
        #: By word, the results of loops whose size the loop decides.
        self._joined: dict[int, DeviceArray] = {}
        self._status = device.holding(np.array(ALL_WELL))

    def number(self, size: Size) -> int:
        return size if isinstance(size, int) else int(sizes.substitute(size, self.symbols))

    def shape(self, type: TensorType) -> tuple[int, ...]:
        return tuple(max(self.number(size), 0) for size in type.shape)

    def run(self, stages: Iterable[Stage]) -> None:
        for stage in stages:
            for check in stage.checks:
                if (margin := self.number(check.attrs["margin"])) < 0 or (margin and check.attrs["zero"]):
                    self._fail(check, check.attrs["complaint"])
            for slot in stage.slots:
                self.words[slot.word] = self._room(slot).address
            for step in stage.steps:
                self._do(step, stage.bound)

    def _room(self, slot: Slot) -> DeviceArray:
        size = max(0, *map(self.number, slot.needs))
        if slot in self._arena and self._arena[slot].nbytes < size:
            # The kernels of a loop's last iteration may still be using it.
            self._device.wait()
            del self._arena[slot]
        if slot not in self._arena:
            self._arena[slot] = self._device.empty([size], dtypes.uint8)
        return self._arena[slot]

    def _fail(self, node: Node, complaint: Complaint) -> None:
        raise with_sizes(complaint, self.symbols).error(node.origin)

    def _read(self, word: int, type: TensorType) -> Array:
        return self._device.read(self.words[word], self.shape(type), type.dtype)

    def _do(self, step: Step, bound: frozenset[Symbol]) -> None:
        node = step.node
        if node in self._launches:
            self._launch(step)
        elif is_entropy(node):
            self._device.upload(self.words[step.results[0]], np.frombuffer(os.urandom(8), np.uint8))
        elif node.op is BIND_SIZE:
            if not 0 <= (count := int(self._read(step.operands[0], node.operands[0].type))) <= GREATEST_SIZE:
                self._fail(node, bad_size(count))
            self.symbols[node.attrs["symbol"]] = count
        elif node.op is COND:
            taken = 0 if self._read(step.operands[0], node.operands[0].type) else 1
            self.run(step.bodies[taken].stages)
            for symbol, (position, axis) in bare_symbols(node.types).items():
                if symbol not in bound:
                    self.symbols[symbol] = self.number(node.attrs["branches"][taken].output_types[position].shape[axis])
        elif node.op in (SCAN, WHILE):
            self._loop(step, self._scan_iterations(step) if node.op is SCAN else self._while_iterations(step))
        elif node.op is DYNAMIC_WHILE:
            self._loop(step, self._dynamic_iterations(step, bound))
        else:
            self._call_python(step)

    def _launch(self, step: Step) -> None:
        addresses = [self.words[word] for word in (*step.operands, *step.results)]
        for name, arguments, blocks in self._launches[step.node]:
            if (count := self.number(blocks)) > 0:
                words = [self._argument(argument, addresses) for argument in arguments]
                self._launchers[name](min(count, self._device.most_blocks), words)
                if STATUS in arguments:
                    self._require_good_indices(step)

    def _argument(self, argument: Argument, addresses: Sequence[int]) -> int:
        if isinstance(argument, Symbol):
            return self.number(argument)
        return addresses[argument] if isinstance(argument, int) else self._status.address

    def _require_good_indices(self, step: Step) -> None:
        """No later kernel may follow a bad index, so the host has to wait and look."""
        if (position := int(self._device.read(self._status.address, (), dtypes.int64))) != ALL_WELL:
            index = self._device.read(self.words[step.operands[0]] + 8 * position, (), dtypes.int64)
            check = step.node.attrs["body"].outputs[0].node
            self._fail(check, bad_index(int(index), **check.attrs))

    def _loop(self, step: Step, iterations: Iterable[None]) -> None:
        """Each carried value goes to and fro between its result and its spare."""
        (body,), words = step.bodies, self.words
        carried = list(zip(body.inputs, body.outputs, step.results, step.spares, strict=False))
        for (old, *_), first in zip(carried, step.operands, strict=False):
            words[old] = words[first]
        for _ in iterations:
            limits.current.get().check()
            for old, new, result, spare in carried:
                words[new] = words[spare if words[old] == words[result] else result]
            self.run(body.stages)
            for old, new, _, _ in carried:
                words[old] = words[new]
        for (old, _, result, _), type in zip(carried, step.node.types, strict=False):
            if words[old] != words[result] and (size := self.number(type.nbytes)):
                self._device.copy(words[result], words[old], size)

    def _scan_iterations(self, step: Step) -> Iterable[None]:
        attrs, length = step.node.attrs, self.number(step.node.attrs["length"])
        sliced = [(whole, word, self.number(type.nbytes)) for whole, word, type in step.sliced()]
        for position in range(length)[:: -1 if attrs["reverse"] else 1]:
            for whole, word, size in sliced:
                self.words[word] = self.words[whole] + position * size
            yield

    def _while_iterations(self, step: Step) -> Iterable[None]:
        while self._read(step.bodies[0].inputs[0], step.node.types[0]):
            yield

    def _dynamic_iterations(self, step: Step, bound: frozenset[Symbol]) -> Iterable[None]:
        (body,), node, words = step.bodies, step.node, self.words
        count, axes = DYNAMIC_WHILE.own_operands(node.attrs), resized_axes(node.attrs)
        pieces: dict[int, list[DeviceArray]] = {i: [] for i in range(count, len(node.types))}
        kept: dict[int, DeviceArray] = {}

        def copied(word: int, type: TensorType) -> DeviceArray:
            return DeviceArray(self._device, words[word], self.shape(type), type.dtype).copy()

        def keep(sources: Sequence[int], types: Sequence[TensorType]) -> None:
            self._device.wait()  # Kernels may still be reading what this lets go of.
            kept.update({i: copied(sources[i], types[i]) for i in range(node.attrs["carried"], count)})
            self.symbols |= {size.inner: kept[size.position].shape[size.axis] for size in axes}
            for i, array in kept.items():
                words[body.inputs[i]] = array.address

        keep(step.operands, [value.type for value in node.operands])
        for _ in self._while_iterations(step):
            yield
            for i, earlier in pieces.items():
                earlier.append(copied(body.outputs[i], node.attrs["body"].output_types[i]))
            keep(body.outputs, node.attrs["body"].output_types)
        self.symbols |= {size.outer: self.symbols[size.inner] for size in axes}
        self.symbols |= {cast(Symbol, node.types[i].shape[0]): sum(x.shape[0] for x in xs) for i, xs in pieces.items()}
        for i, parts in ({i: [array] for i, array in kept.items()} | pieces).items():
            result, type = step.results[i], node.types[i]
            if not sizes.symbols_in(type.shape) <= bound:
                self._joined[result] = self._device.empty(self.shape(type), type.dtype)
                words[result] = self._joined[result].address
            for part, start in zip(parts, accumulate((x.nbytes for x in parts), initial=words[result]), strict=False):
                if part.nbytes:
                    self._device.copy(start, part.address, part.nbytes)
        self._device.wait()

    def _call_python(self, step: Step) -> None:
        node = step.node
        operands = [self._read(word, value.type) for word, value in zip(step.operands, node.operands, strict=True)]
        with originating(node.origin):
            results = evaluate(node.op, operands, resolved(node.attrs, self.symbols))
        for word, result in zip(step.results, results, strict=True):
            if result.size:
                self._device.upload(self.words[word], np.ascontiguousarray(result))
