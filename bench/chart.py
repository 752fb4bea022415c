"""Draws comparisons as bars on a logarithmic scale."""

import math
from xml.sax.saxutils import escape

from bench.report import TIMES, number

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 860, 350, 700, 64, 22
_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)

_STYLE = """
    text { font: 13px system-ui, sans-serif; fill: #1f2328 }
    .title { font-size: 15px; font-weight: 600 }
    .minor { font-size: 11px; fill: #59636e }
    .grid { stroke: #d8dee4 }
    .even { stroke: #59636e }
    .faster { fill: #6cb0f0 }
    .slower { fill: #f0a860 }
"""


def draw(rows):
    values = [1, *(row.ratio for row in rows)]
    least, most = math.log(min(values) / 1.3), math.log(max(values) * 1.1)
    bottom = _TOP + _ROW * len(rows)

    def x(ratio):
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log(ratio) - least) / (most - least), 1)

    shapes = [
        f'<rect width="{_WIDTH}" height="{bottom + 30}" fill="#fff"/>',
        _text(16, 26, "How many times as fast, or as frugal, Gapless is", "title"),
        _text(16, 44, "Medians, on a logarithmic scale. Orange is where the other is ahead.", "minor"),
    ]
    for tick in (tick for tick in _TICKS if least <= math.log(tick) <= most):
        shapes.append(_line(x(tick), _TOP - 4, bottom, "even" if tick == 1 else "grid"))
        shapes.append(_text(x(tick), bottom + 16, f"{tick:g}{TIMES}", "minor", "middle"))
    for position, row in enumerate(rows):
        y = _TOP + _ROW * position
        start, end = sorted((x(1), x(row.ratio)))
        style = "faster" if row.ratio >= 1 else "slower"
        shapes += [
            _text(16, y + 15, row.work),
            f'<rect class="{style}" x="{start}" y="{y + 4}" width="{end - start:.1f}" height="14"/>',
            _text(_RIGHT + 50, y + 15, f"{number(row.ratio)}{TIMES}", anchor="end"),
            _text(_RIGHT + 58, y + 15, row.against, "minor"),
        ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 30}" width="{_WIDTH}" role="img">'
    return "\n".join([head, f"<style>{_STYLE}</style>", *shapes, "</svg>\n"])


def _text(x, y, text, style="", anchor="start"):
    return f'<text x="{x}" y="{y}" class="{style}" text-anchor="{anchor}">{escape(text.replace("`", ""))}</text>'


def _line(x, top, bottom, style):
    return f'<line x1="{x}" x2="{x}" y1="{top}" y2="{bottom}" class="{style}"/>'
