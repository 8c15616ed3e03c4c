"""The shape of the register tile in which products are accumulated."""

from typing import NamedTuple

from plait.ir.dtypes import DType
from plait.ir.sizes import Size, ceil_divide
from plait.kernel.dots import has_byte_dots
from plait.kernel.target import Target

# Each row needs a pointer, and x86 has few registers to hold them.
_MOST_ROWS = 12


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def tile_of_width(columns: int, dtype: DType, target: Target, *, of_bytes: bool = False) -> Tile:
    """The tallest tile that leaves registers for one row of the panel and one broadcast element."""
    lanes = _lanes(dtype, target)
    vectors = columns // lanes
    if of_bytes:
        # Without an instruction of their own, bytes are widened first, into twice the registers.
        spare = 1 if has_byte_dots(target) else vectors + 4
    else:
        spare = 1 if target.has_multiply_add and dtype.kind == "f" else 2
    rows = (target.registers - vectors - spare) // vectors
    return Tile(min(rows, _MOST_ROWS if vectors < 3 else 8), vectors, lanes)


def choose_tile(columns: Size, dtype: DType, target: Target) -> Tile:
    """The tile that wastes least, on padding the last panel and on loads."""
    lanes = _lanes(dtype, target)
    tiles = [tile_of_width(vectors * lanes, dtype, target) for vectors in range(1, target.registers // 8 + 1)]
    if not isinstance(columns, int):
        return tiles[1]

    def cost(tile: Tile) -> float:
        padded = ceil_divide(columns, tile.columns) * tile.columns
        assert isinstance(padded, int)
        loads_per_product = 1 / tile.rows + 1 / tile.vectors
        return padded * (1 + loads_per_product / 4)

    return min(tiles, key=cost)


def _lanes(dtype: DType, target: Target) -> int:
    return target.vector_bytes // max(dtype.itemsize, 4)
