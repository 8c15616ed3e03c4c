"""The race as a picture."""

from collections.abc import Mapping
from html import escape

from benchmarks.race import Results
from benchmarks.report import speedups

LEFT, TOP, ROW, WIDTH = 150, 40, 26, 420


def chart(races: Mapping[str, Results], threads: int) -> str:
    """An SVG with one bar a model."""
    bars = speedups(races)
    scale, bottom = WIDTH / max(1, *bars.values()), TOP + ROW * len(bars)
    parts = [f'<text x="10" y="22">Speed against the faster of onnxruntime and OpenVINO (threads: {threads})</text>']
    for row, (name, speedup) in enumerate(bars.items()):
        top = TOP + ROW * row
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{speedup * scale:.0f}" height="20" fill="#4a7fb5"/>',
            f'<text x="{LEFT + max(speedup, 1) * scale + 6:.0f}" y="{top + 15}">{speedup:.2f}</text>',
        ]
    parts.append(f'<path d="M{LEFT + scale:.0f} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>')
    parts.append(f'<text x="{LEFT + scale:.0f}" y="{bottom + 14}" text-anchor="middle">as fast</text>')
    size = f'width="{LEFT + WIDTH + 50}" height="{bottom + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
