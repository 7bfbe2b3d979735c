"""Draws the first table of docs/performance.md as docs/speed.svg."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
CASES = ("prefill", "decode", "8 streams", "decode at depth", "long prefill")
ROW = re.compile(r"^\| ([^|]+) \|( \*\*.+)\|$", re.MULTILINE)
COLOURS = ("#0f766e", "#2563eb", "#b45309")
LEFT, TOP, UNIT, BAR = 130, 56, 200, 18  # pixels; UNIT is the faster peer's speed
LEGEND_STEP = 180


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#1f2937") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def chart(ratios: dict[str, list[float]]) -> str:
    group = (len(ratios) + 1) * BAR
    width, bottom = LEFT + round(UNIT * max(map(max, ratios.values()))) + 60, TOP + len(CASES) * group - BAR
    shapes = [
        f'<rect width="{width}" height="{bottom + 30}" fill="#fff"/>',
        text(12, 20, "Speed as a multiple of the faster of llama.cpp and ik_llama.cpp, on 2 Ice Lake cores"),
        *(text(LEFT - 10, TOP + n * group + BAR - 5, case, "end") for n, case in enumerate(CASES)),
    ]
    for place, ((name, values), colour) in enumerate(zip(ratios.items(), COLOURS, strict=True)):
        shapes.append(text(12 + LEGEND_STEP * place, 43, f"■ {name}", colour=colour))
        for number, ratio in enumerate(values):
            y = TOP + number * group + place * BAR
            shapes.append(
                f'<rect x="{LEFT}" y="{y}" width="{UNIT * ratio:g}" height="{BAR - 2}" fill="{colour}"/>'
            )
            shapes.append(text(LEFT + 6, y + BAR - 5, f"{ratio:.2f}", colour="#fff"))
    shapes.append(f'<path d="M{LEFT + UNIT} {TOP - 4}V{bottom + 4}" stroke="#111" stroke-dasharray="4 3"/>')
    shapes.append(text(LEFT + UNIT, bottom + 19, "the faster peer", "middle"))
    size = f'width="{width}" height="{bottom + 30}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    rows = ROW.findall((DOCS / "performance.md").read_text())[: len(COLOURS)]
    ratios = {name: [float(ratio) for ratio in re.findall(r"\*\*(.+?)\*\*", cells)] for name, cells in rows}
    (DOCS / "speed.svg").write_text(chart(ratios))
