"""What `quantize` chose, and what it measured."""

from dataclasses import dataclass

from plait.ir.graph import quoted
from plait.text import table


@dataclass(frozen=True)
class LayerReport:
    #: Its node's name in the file, or else its weight's.
    name: str
    operator: str
    #: One of the methods other than "auto", or "float".
    choice: str
    #: An estimate of the outputs' error, were only this layer quantised.
    error: float
    #: Of its weight, with the scales.
    nbytes: int


@dataclass(frozen=True)
class Report:
    """Print it for a table. `dataclasses.asdict` makes it fit for JSON."""

    layers: tuple[LayerReport, ...]
    #: Measured on the samples that were kept out of calibration.
    error: float
    max_error: float
    calibration_samples: int
    held_out_samples: int
    #: Of all the weights and constants.
    nbytes: int
    float_nbytes: int
    #: Of one run on the first held-out sample, on this machine.
    seconds: float
    float_seconds: float

    def __str__(self) -> str:
        rows = [
            ("layer", "operator", "choice", "error", "bytes"),
            *((quoted(x.name), x.operator, x.choice, f"{x.error:.2g}", f"{x.nbytes:,}") for x in self.layers),
        ]
        ratio = self.float_seconds / self.seconds
        verdict = f"{ratio:.2f} times as fast as float" if ratio > 1 else f"float is faster, by {1 / ratio:.2f} times"
        return "\n".join(
            [
                *table(rows),
                "",
                f"error  {self.error:.3g} on {self.held_out_samples} held-out samples, of {self.max_error:g} allowed",
                f"size   {self.nbytes:,} bytes, {self.nbytes / self.float_nbytes:.0%} of {self.float_nbytes:,}",
                f"speed  {self.seconds * 1e3:.3g} ms against {self.float_seconds * 1e3:.3g} ms: {verdict}",
            ]
        )
