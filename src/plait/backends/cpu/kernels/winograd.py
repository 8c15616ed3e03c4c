"""Fused Winograd convolution: a task takes a few squares through their transform, products and transform back."""

from plait.backends.cpu.fusion.joining import square_at
from plait.backends.cpu.kernels import pointwise
from plait.backends.cpu.kernels.contraction import Contraction
from plait.backends.cpu.kernels.kernel import Kernel
from plait.backends.cpu.tiles import COMMON_HEIGHT, tile_of_width
from plait.ir import sizes
from plait.ir.graph import Graph, Node
from plait.ir.sizes import Size, ceil_divide
from plait.lowering.contraction import dimensions
from plait.lowering.fusion import owner, stages_of
from plait.lowering.indexing import any_index, flatten
from plait.lowering.scalars import Program

# So many squares repay reading the weights from the last level of cache.
_SQUARES = COMMON_HEIGHT
_BLOCKS_PER_THREAD = 4


def _square_bytes(stage: Node) -> Size:
    """The values that are handed on are [image, down, across, side, side, channel]."""
    return sizes.product(stage.result.type.shape[3:]) * stage.result.type.dtype.itemsize


def scratch_bytes(body: Graph) -> Size:
    return _SQUARES * sizes.total(map(_square_bytes, stages_of(body)[:2]))


def write(kernel: Kernel, body: Graph) -> None:
    arithmetic, (first, middle, last), (*operands, result, scratch) = kernel.arithmetic, stages_of(body), kernel.buffers
    buffers = {**dict(zip(body.inputs, operands, strict=True)), last.result: result}
    (*counts, side), image = first.result.type.shape[:4], last.result.type.shape
    products = Program(middle.attrs["body"])
    assert products.anchor is not None
    squares, shape = sizes.product(counts), dimensions(products.anchor)
    cycles = sizes.product(shape) // (2 * kernel.target.lanes)
    # With many threads, blocks are smaller, so that each gets a few.
    height = tile_of_width(int(products.anchor.operands[1].type.shape[-1]), first.result.type.dtype, kernel.target).rows
    each = sizes.minimum(
        sizes.maximum(squares // (_BLOCKS_PER_THREAD * height * kernel.threads), 1), _SQUARES // height
    )
    with kernel.tasks([ceil_divide(squares, each * height)], cycles) as (block,):
        start = arithmetic.opaque(block * each) * height
        stop = kernel.least(arithmetic.opaque(start + each * height), squares)
        # A stage counts from the start of a whole value. So each block is moved back by the offset of its own squares.
        own = kernel.thread * scratch_bytes(body)
        for stage, offset in ((first, own), (middle, own + _SQUARES * _square_bytes(first))):
            buffers[stage.result] = arithmetic.address(scratch, offset - start * _square_bytes(stage), 1)
        sources = {
            stage: [buffers[owner(v)] for v in (*stage.operands, stage.result)] for stage in (first, middle, last)
        }

        with kernel.within_task(sources[first]), arithmetic.loop(start, stop) as square:
            inner = any_index(first.result.type.shape[3:])
            space = (*arithmetic.unflatten(square, counts), *inner)
            program = Program(first.attrs["body"], space=space)
            pointwise.write_part(kernel, program, inner, flatten(space, first.result.type.shape))
        with kernel.within_task(sources[middle]), arithmetic.loop(0, shape.batch) as member:
            Contraction(kernel, products).write_rows(member, (start, stop))
        with kernel.within_task(sources[last]), arithmetic.loop(start, stop) as square:
            place = arithmetic.unflatten(square, counts)
            space, inner = square_at(place, side - 2, image[-1])
            program = Program(last.attrs["body"], space=space)
            within = [length - 1 - position for length, position in zip(image[1:3], space[1:3], strict=True)]
            pointwise.write_part(kernel, program, inner, flatten(space, image), within)
