"""The functions that the header declares. A context is the frame of a run, with a few fields and a pool before it."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from plait.backends.cpu import frame, pool, runtime
from plait.backends.cpu.driver import ALIGNMENT, Driver, Saturating, laid_out
from plait.backends.cpu.image import RUN, Options
from plait.backends.cpu.library import interface as abi
from plait.backends.cpu.library.interface import Interface, Status, Weights
from plait.backends.cpu.library.processor import baseline, return_unless_suited
from plait.ir import sizes
from plait.ir.graph import Node, TensorType
from plait.ir.sizes import Symbol
from plait.kernel import memory
from plait.kernel.function import Function, Module, Variable
from plait.kernel.values import I32, I64, PTR, Type, Value, select
from plait.lowering.planning import Plan
from plait.ops.checks import BIND_SIZE, CHECK, GREATEST_SIZE

WEIGHTS_SECTION = ".rodata.plait_weights"
# Byte offsets in a context. The mapping is that of the file of weights.
_ARENA, _ARENA_BYTES, _ARENA_USED, _MAPPING, _MESSAGE, _HAS_RUN, _POOL = 0, 8, 16, 24, 32, 40, 128
_READ_ONLY_AND_CLOSED_ON_EXEC, _SEEK_END, _PROT_READ, _MAP_PRIVATE = 0x80000, 2, 1, 2


class Entries:
    def __init__(self, module: Module, plan: Plan, options: Options, interface: Interface, weights: Weights) -> None:
        self._module, self._plan, self._interface, self._weights = module, plan, interface, weights
        self._threads = options.threads
        self._frame = _POOL + (pool.state_bytes(self._threads) if self._threads > 1 else 0)
        self._pool = None
        if self._threads > 1:
            self._pool = pool.Pool(module, lambda words: words.offset(_POOL - self._frame), grows=False)
        with module.function(runtime.RESERVE, [PTR, PTR, I64], PTR, export=True) as function:
            self._reserve(function)
        self._driver = Driver(module, plan, self._threads)

    def write(self) -> None:
        plan, graph = self._plan, self._plan.graph
        with self._entry("destroy", [PTR]) as destroy:
            self._destroy(destroy)
        with self._entry("create", [PTR, PTR], I32) as function:
            self._create(function, destroy.name)
        with self._entry("run", [PTR, PTR, PTR, PTR], I32) as function:
            self._run(function)
        with self._entry("arena_bytes", [PTR], I64) as function:
            self._arena_bytes(function)
        for name, type, field in (("arena_used", I64, _ARENA_USED), ("message", PTR, _MESSAGE)):
            with self._entry(name, [PTR], type) as function:
                self._return_if(function.parameters[0].eq(0), function.constant(type, 0))
                function.return_(memory.load(type, function.parameters[0].offset(field)))
        self._texts("status_text", list(abi.MEANINGS.values()))
        self._texts("size_name", [symbol.name for symbol in plan.given])
        self._count("size", len(plan.given))
        self._describe("input", self._interface.inputs, graph.input_types)
        self._describe("output", self._interface.outputs, graph.output_types)

    @contextmanager
    def _entry(self, name: str, parameters: Sequence[Type], result: Type | None = None) -> Iterator[Function]:
        """Any of these may be called on a processor that `create` would refuse."""
        name, target = f"{self._interface.name}_{name}", baseline(self._module.target)
        with self._module.function(name, parameters, result, export=True, target=target) as function:
            yield function

    @staticmethod
    def _return_if(condition: Value, result: Value | Status) -> None:
        function = condition.function
        with function.when(condition):
            function.return_(function.constant(I32, result) if isinstance(result, Status) else result)

    def _text(self, function: Function, text: str) -> Value:
        return function.address_of(self._module.text(text.encode(errors="backslashreplace").replace(b"\0", b"?")))

    def _reserve(self, function: Function) -> None:
        """From the caller's arena, if there is one. A block that outgrows its place within a run gets a new one."""
        words, block, size = function.parameters
        context = words.offset(-self._frame)
        with function.when(memory.load(PTR, context.offset(_ARENA)).eq(0)):
            function.return_(runtime.from_heap(block, size))
        with function.when(size >= memory.load(I64, block.offset(8))):
            used = memory.load(I64, context.offset(_ARENA_USED))
            memory.store(used + _padded(size), context.offset(_ARENA_USED))
            self._return_if(used + _padded(size) > memory.load(I64, context.offset(_ARENA_BYTES)), block.like(0))
            memory.store(memory.load(PTR, context.offset(_ARENA)).offset(used), block)
            memory.store(_padded(size), block.offset(8))
        function.return_(memory.load(PTR, block))

    def _create(self, function: Function, destroy: str) -> None:
        result, given = function.parameters
        self._return_if(result.eq(0), Status.BAD_ARGUMENT)
        memory.store(result.like(0), result)
        return_unless_suited(function, function.constant(I32, Status.BAD_CPU))
        options = select(given.eq(0), function.address_of(self._module.text(bytes(32))), given)
        threads, arena = memory.load(I64, options.offset(abi.THREADS)), memory.load(PTR, options.offset(abi.ARENA))
        self._return_if((threads < 0) | (threads > self._threads) | _misaligned(arena, ALIGNMENT), Status.BAD_ARGUMENT)

        place, size = function.stack(8), function.index(self._frame + 8 * self._plan.words)
        refused = function.call_external("posix_memalign", I32, place, function.index(_POOL), size)
        self._return_if(refused.ne(0), Status.NO_MEMORY)
        context = memory.load(PTR, place)
        function.call_external("memset", PTR, context, function.constant(I32, 0), size)
        memory.store(arena, context.offset(_ARENA))
        memory.store(memory.load(I64, options.offset(abi.ARENA_BYTES)), context.offset(_ARENA_BYTES))
        memory.store(self._text(function, abi.MEANINGS[Status.OK]), context.offset(_MESSAGE))
        if self._pool:
            pool.reset(context.offset(_POOL), self._threads)
        if self._weights.mark is None:
            weights = function.address_of(self._module.section(WEIGHTS_SECTION))
        else:
            with function.when(~self._map(context, memory.load(PTR, options.offset(abi.WEIGHTS_PATH)))):
                function.run(destroy, context)
                function.return_(function.constant(I32, Status.BAD_WEIGHTS))
            weights = memory.load(PTR, context.offset(_MAPPING)).offset(len(self._weights.mark))
        words, offsets = (
            function.address_of(self._module.table(I64, list(side)))
            for side in (self._weights.offsets, self._weights.offsets.values())
        )
        with function.loop(0, len(self._weights.offsets)) as i:
            word, offset = (memory.load(I64, table.offset(i, 8)) for table in (words, offsets))
            memory.store(weights.offset(offset), frame.word(context.offset(self._frame), word))
        if self._pool:
            self._pool.start(context.offset(_POOL), select(threads.eq(0), self._threads, threads))
        memory.store(context, result)
        function.return_(function.constant(I32, Status.OK))

    @property
    def _file_bytes(self) -> int:
        return len(self._weights.mark or b"") + self._weights.nbytes

    def _map(self, context: Value, path: Value) -> Value:
        """Maps the file of weights, and returns whether it is the right one."""
        function, mark = context.function, self._weights.mark or b""
        size, is_right = function.index(self._file_bytes), Variable(function.index(0))

        def small(number: int) -> Value:
            return function.constant(I32, number)

        with function.when(path.ne(0)):
            # Linux passes the fixed arguments of a variadic function like any others.
            file = function.call_external("open", I32, path, small(_READ_ONLY_AND_CLOSED_ON_EXEC))
            with function.when(file >= 0):
                with function.when(function.call_external("lseek", I64, file, size.like(0), small(_SEEK_END)).eq(size)):
                    arguments = (path.like(0), size, small(_PROT_READ), small(_MAP_PRIVATE), file, size.like(0))
                    mapping = function.call_external("mmap", PTR, *arguments)
                    with function.when(_as_integer(mapping).ne(-1)):
                        memory.store(mapping, context.offset(_MAPPING))
                        expected, count = function.address_of(self._module.text(mark)), function.index(len(mark))
                        is_right.set(function.call_external("memcmp", I32, mapping, expected, count).eq(0).to(I64))
                function.call_external("close", I32, file)
        return is_right.get().ne(0)

    def _destroy(self, function: Function) -> None:
        (context,) = function.parameters
        with function.when(context.ne(0)):
            if self._pool:
                pool.stop(context.offset(_POOL))
            with function.when(memory.load(PTR, context.offset(_ARENA)).eq(0)):
                for block in self._driver.blocks:
                    function.run_external("free", frame.read(PTR, context.offset(self._frame), block))
            with function.when((mapping := memory.load(PTR, context.offset(_MAPPING))).ne(0)):
                function.call_external("munmap", I32, mapping, function.index(self._file_bytes))
            function.run_external("free", context)

    def _given(self, values: Value, failure: Value | Status) -> dict[Symbol, Value]:
        """The caller's free sizes, once they have been checked."""
        if not self._plan.given:
            return {}
        self._return_if(values.eq(0), failure)
        found = {symbol: memory.load(I64, values.offset(i, 8)) for i, symbol in enumerate(self._plan.given)}
        self._return_if(reduce(operator.or_, ((n < 0) | (n > GREATEST_SIZE) for n in found.values())), failure)
        return found

    def _run(self, function: Function) -> None:
        (context, values, inputs, outputs), plan = function.parameters, self._plan
        self._return_if(context.eq(0), Status.BAD_ARGUMENT)
        words = context.offset(self._frame)
        memory.store(self._text(function, abi.MEANINGS[Status.BAD_ARGUMENT]), context.offset(_MESSAGE))
        memory.store(function.index(0), context.offset(_HAS_RUN))
        given = self._given(values, Status.BAD_ARGUMENT)
        for symbol, value in given.items():
            frame.write(value, words, plan.symbols[symbol])
        self._return_if(outputs.eq(0) | (inputs.eq(0) & bool(plan.graph.inputs)), Status.BAD_ARGUMENT)
        places = [(inputs, i, type) for i, type in enumerate(plan.graph.input_types)]
        places += [(outputs, i, plan.graph.output_types[i]) for i in plan.provided]
        for word, (array, i, type) in enumerate(places, frame.RESERVED):
            data, has_elements = (
                memory.load(PTR, array.offset(i, 8)),
                Saturating(function, given.__getitem__).value(type.size) > 0,
            )
            self._return_if((data.eq(0) & has_elements) | _misaligned(data, type.dtype.itemsize), Status.BAD_ARGUMENT)
            frame.write(data, words, word)
        with function.when(memory.load(PTR, context.offset(_ARENA)).ne(0)):
            for block in self._driver.blocks:
                frame.write(function.index(0), words, block + 1)
            memory.store(function.index(0), context.offset(_ARENA_USED))
        frame.write(function.index(0), words, frame.FAILED)

        failure = function.call(f"@{RUN}", I32, words).to(I64)
        statuses, messages = zip(
            (Status.OK, abi.MEANINGS[Status.OK]), *map(_explained, self._driver.failures), strict=True
        )
        memory.store(self._text_at(failure, messages), context.offset(_MESSAGE))
        with function.when(failure.eq(0)):
            memory.store(function.index(1), context.offset(_HAS_RUN))
            for i, word in enumerate(plan.outputs):
                if i not in plan.provided:
                    memory.store(frame.read(PTR, words, word), outputs.offset(i, 8))
        function.return_(self._number_at(failure, statuses))

    def _arena_bytes(self, function: Function) -> None:
        needs, unknown = self._driver.block_needs, function.index(-1)
        if not sizes.symbols_in(size for block in needs for slot in block for size in slot) <= self._plan.given.keys():
            function.return_(unknown)
            return
        arithmetic = Saturating(function, self._given(function.parameters[0], unknown).__getitem__)
        function.return_(sum((_padded(laid_out(arithmetic, block)[1]) for block in needs), function.index(0)))

    def _number_at(self, position: Value, numbers: Sequence[int]) -> Value:
        return memory.load(I32, position.function.address_of(self._module.table(I32, numbers)).offset(position, 4))

    def _text_at(self, position: Value, texts: Sequence[str]) -> Value:
        found = self._text(position.function, "")
        for text in dict.fromkeys(texts):
            same = (position.eq(i) for i, other in enumerate(texts) if other == text)
            found = select(reduce(operator.or_, same), self._text(position.function, text), found)
        return found

    def _position(self, given: Value, count: int, failure: Value | Status) -> Value:
        self._return_if((given < 0) | (given >= count), failure)
        return given.to(I64)

    def _texts(self, name: str, texts: Sequence[str]) -> None:
        with self._entry(name, [I32], PTR) as function:
            function.return_(
                self._text_at(self._position(function.parameters[0], len(texts), function.constant(PTR, 0)), texts)
            )

    def _count(self, kind: str, count: int) -> None:
        with self._entry(f"{kind}_count", [], I32) as function:
            function.return_(function.constant(I32, count))

    def _describe(self, side: str, names: Sequence[str], types: Sequence[TensorType]) -> None:
        self._count(side, len(names))
        self._texts(f"{side}_name", names)
        facts = {"type": [abi.ELEMENT_TYPES[type.dtype.name] for type in types], "rank": [type.ndim for type in types]}
        for fact, numbers in facts.items():
            with self._entry(f"{side}_{fact}", [I32], I32) as function:
                position = self._position(function.parameters[0], len(types), function.constant(I32, -1))
                function.return_(self._number_at(position, numbers))
        with self._entry(f"{side}_shape", [I32, PTR, PTR], I32) as function:
            self._write_shape(function.parameters[0], self._given(function.parameters[1], Status.BAD_ARGUMENT), types)
        if side == "output":
            with self._entry("result_shape", [I32, PTR, PTR], I32) as function:
                context = function.parameters[1]
                self._return_if(context.eq(0), Status.BAD_ARGUMENT)
                self._return_if(memory.load(I64, context.offset(_HAS_RUN)).eq(0), Status.BAD_ARGUMENT)
                words, symbols = context.offset(self._frame), self._plan.symbols.items()
                self._write_shape(function.parameters[0], {s: frame.read(I64, words, w) for s, w in symbols}, types)

    def _write_shape(self, index: Value, known: dict[Symbol, Value], types: Sequence[TensorType]) -> None:
        function, shape = index.function, index.function.parameters[-1]
        position, arithmetic = (
            self._position(index, len(types), Status.BAD_ARGUMENT),
            Saturating(function, known.__getitem__),
        )
        for i, type in enumerate(types):
            with function.when(position.eq(i)):
                self._return_if(shape.eq(0) & bool(type.ndim), Status.BAD_ARGUMENT)
                for axis, size in enumerate(type.shape):
                    is_known = sizes.symbols_in([size]) <= known.keys()
                    memory.store(arithmetic.value(sizes.maximum(size, 0) if is_known else -1), shape.offset(axis, 8))
        function.return_(function.constant(I32, Status.OK))


def _padded(size: Value) -> Value:
    """Even a block without bytes takes room, so that its address is its own."""
    return (size + ALIGNMENT) & -ALIGNMENT


def _as_integer(pointer: Value) -> Value:
    return pointer.function.pure(I64, f"ptrtoint {pointer} to i64", pointer)


def _misaligned(pointer: Value, alignment: int) -> Value:
    return (_as_integer(pointer) & (alignment - 1)).ne(0)


def _explained(node: Node | None) -> tuple[Status, str]:
    if node is None:
        return Status.NO_MEMORY, abi.MEANINGS[Status.NO_MEMORY]
    if node.op is CHECK:
        return (
            Status.BAD_SIZE,
            f"{node.attrs['complaint'].operation} {node.origin} needs {node.attrs['complaint'].need}",
        )
    status = Status.BAD_SIZE if node.op is BIND_SIZE else Status.BAD_INDEX
    return status, f"{abi.MEANINGS[status]} {node.origin}"
