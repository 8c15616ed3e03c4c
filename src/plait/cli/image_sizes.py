"""Realistic sizes for the inputs that look like images. One pixel says nothing of a model's cost, if it runs at all."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

# ImageNet's, and a multiple of 32, the stride of most backbones.
_IMAGE_SIDE = 224
# Other numbers of channels are features, such as a diffusion model's latents, which are far smaller.
_FEATURE_SIDE = 64
_SIDE = re.compile(r"height|width|^[hw]$", re.IGNORECASE)
_LENGTH = re.compile(r"seq|len|token", re.IGNORECASE)


def image_sizes(ports: Mapping[str, Any], chosen: Mapping[str, int]) -> dict[str, int]:
    """By label, for the free sizes that are not `chosen`. An image of which one side is chosen is square."""
    found: dict[str, int] = {}
    for port in ports.values():
        shape = [size if isinstance(size, int) else str(size) for size in port.shape or ()]
        if not (layout := _layout(shape)):
            continue
        channels, sides = layout
        side = _FEATURE_SIDE if isinstance(channels, int) and channels not in (1, 3) else _IMAGE_SIDE
        side = next((chosen[label] for label in sides if label in chosen), side)
        if isinstance(channels, str):
            found.setdefault(channels, 3)
        found = dict.fromkeys(sides, side) | found
    return {label: size for label, size in found.items() if label not in chosen}


def _layout(shape: Sequence[int | str]) -> tuple[int | str, list[str]] | None:
    """The channels and the labels of the free sides, if the shape is [batch,] C, H, W or [batch,] H, W, C."""
    if len(shape) not in (3, 4):
        return None
    first, middle, last = shape[-3:]
    for channels, height, width in ((first, middle, last), (last, first, middle)):
        sides = [size for size in (height, width) if isinstance(size, str)]
        if len(shape) == 3:  # A batch of sounds has one channel too.
            is_shaped_so = channels == 3 and len(sides) == 2 and not any("batch" in label for label in sides)
        else:  # A line of text has a free width alone. A free height alone is more likely a KV cache.
            is_shaped_so = channels in (1, 3) and isinstance(width, str)
        is_named_so = len(sides) == 2 and all(map(_SIDE.search, sides))
        # An attention mask is shaped like a grey image.
        if (is_shaped_so and not any(map(_LENGTH.search, sides))) or is_named_so:
            return channels, sides
    return None
