"""First steps of a graph, with the sizes that select a kernel of their own, which chance would seldom meet."""

from fuzzing.builder import AROUND_VECTORS, FLOATS, NUMBERS, SHORT
from fuzzing.codes import BYTES, coded
from plait import ops


def _start(b, shape, dtype):
    x = b.first_input(shape, dtype)
    return b.alike(x) if b.chance(0.3) else x


def few_rows(b):
    x = _start(
        b, [*b.choice([(), (), (1,), (2,)]), b.randint(1, 4), b.choice([7, 33, 64, 130, 520])], b.choice(NUMBERS)
    )
    return x @ b.operand([x.shape[-1], b.choice([*AROUND_VECTORS, 130, 256, 500])], x.dtype)


def turned_product(b):
    rows = b.choice([4, 8, 16, 16, 32])
    depth, columns = (4 * rows + b.choice([0, 1, 7, 16, 70]) for _ in "ab")
    x = b.input([rows, depth], b.choice(FLOATS))
    return x @ b.input([columns, depth], x.dtype, frozen=0).mT


def many_sums(b):
    shape = [b.choice([16, 33, 64, 65, 79]), *b.choice([(), (), (2,), (3,)]), b.choice([*AROUND_VECTORS, 130, 1100])]
    x = _start(b, b.choice([shape, shape, [2, *shape[:-1], 37], [shape[0] % 70, 4200]]), b.choice(NUMBERS))
    return ops.sum(x * b.partner(x) if b.chance(0.5) else x, b.choice([[-1], range(1, x.ndim)]), b.chance(0.5))


def _narrow_matrix(b, rows, columns, dtype):
    if b.chance(0.3):
        return b.operand([rows, columns], b.choice(["float16", "bfloat16"]), frozen=1).astype(dtype)
    if b.chance(0.3):
        codes = b.operand([rows, columns], b.choice(BYTES), frozen=1)
        axis = b.randrange(2)
        return ops.dequantize(codes, b.input([codes.shape[axis]], dtype, frozen=1) / 64, None, axis)
    block, bits = b.choice([8, 16, 32]), b.choice([2, 4, 4, 8])
    blocks = -(-columns // block)
    codes = b.input([rows, blocks, block * bits // 8], "uint8", frozen=1)
    shifts = ops.asarray(list(range(0, 8, bits)), "uint8")
    fields = codes[..., None] >> shifts if b.chance(0.5) else codes[..., None, :] >> shifts[:, None]
    steps = ops.reshape(fields & (2**bits - 1), (rows, blocks, block)).astype(dtype) - 2 ** (bits - 1)
    return ops.reshape(steps * b.input([rows, blocks, 1], dtype, frozen=1), (rows, blocks * block))[:, :columns]


def narrow_weights(b):
    rows, columns, is_turned = b.choice([128, 133, 257]), b.choice([128, 160, 161, 288]), b.chance(0.7)
    x = b.first_input([b.choice([1, 1, *SHORT, 29])], b.choice(FLOATS), [columns if is_turned else rows])
    b.tensors.append(x)
    matrix = _narrow_matrix(b, rows, columns, x.dtype)
    if is_turned and b.chance(0.3):
        looked_up = ops.take(matrix, b.indices(x.shape[:1], rows))
        x = looked_up if b.chance(0.5) else x + looked_up
        if b.chance(0.5):
            return x
    return x @ (matrix.mT if is_turned else matrix)


def quantized_layer(b):
    shape = [b.choice([1, 2]), b.choice([3, 4, 8, 16, 17]), *(b.choice([5, 8, 17]) for _ in range(b.randint(1, 2)))]
    b.tensors.append(x := b.first_input(shape, b.choice(BYTES)))
    return b.step(x, [coded])[0]


def wide_convolution(b):
    x = b.input([channels := b.choice([64, 67]), *(b.choice([9, 12, 23]) for _ in "ab")], "float32")
    slides = [ops.Slide(low=b.choice([0, 1, 1, 2]), high=b.choice([0, 1, 1])) for _ in "ab"]
    return ops.conv(x[None], b.input([b.choice([64, 70]), channels, 3, 3], "float32", frozen=1), slides)


OPENINGS = [wide_convolution, *[few_rows, turned_product, many_sums, narrow_weights, quantized_layer] * 3]
