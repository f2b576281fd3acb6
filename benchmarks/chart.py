"""The rates of the five shapes as an SVG bar chart."""

from collections.abc import Mapping

_COLOURS = ("#2f6fdb", "#8a8f98", "#c3c7ce")
_LEFT, _BAR, _LONGEST = 170, 16, 430


def chart(rates: Mapping[str, Mapping[str, float]]) -> str:
    top = max(rate for contenders in rates.values() for rate in contenders.values())
    parts, y = ['<text x="12" y="22" font-weight="bold">Tasks a second, two slots</text>'], 36
    for shape, contenders in rates.items():
        parts.append(f'<text x="12" y="{y + 12}" font-weight="bold">{shape}</text>')
        for colour, (name, rate) in zip(_COLOURS, contenders.items(), strict=True):
            width = max(1, round(rate / top * _LONGEST))
            parts += [
                f'<text x="{_LEFT - 6}" y="{y + 12}" text-anchor="end">{name}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{width}" height="{_BAR - 2}" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6}" y="{y + 12}">{rate:,.0f}</text>',
            ]
            y += _BAR
        y += 12
    size = f'width="{_LEFT + _LONGEST + 70}" height="{y}"'
    style = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}><rect {size} fill="white"/>'
    return "\n".join([head, *parts, "</svg>\n"])
