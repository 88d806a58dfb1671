"""Throughput as an SVG bar chart."""

import statistics

from .results import Results
from .setting import ENTRANTS

WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP = 720, 230, 430, 24, 44
# The chart paints its own background, so it stays readable on a page whose theme differs from the system's.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.page { fill: #fff } .other { fill: #9aa4af } .ours { fill: #0969da } line { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .page { fill: #0d1117 } .other { fill: #59636e } .ours { fill: #4493f8 } line { stroke: #e6edf3 }
}
"""
TITLE = "Tasks per second: median and range (higher is better)"


def svg(results: Results) -> str:
    bars = [
        (entrant, samples)
        for entrant in ENTRANTS
        if (samples := results.samples("throughput", entrant.label, "tasks_per_second", "fast"))
    ]
    scale = BAR_WIDTH / max(max(samples) for _, samples in bars)
    height = TOP + ROW_HEIGHT * len(bars) + 12
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height}" role="img">',
        f"<title>{TITLE}</title><style>{STYLE}</style>",
        f'<rect class="page" width="{WIDTH}" height="{height}" rx="6"/>',
        f'<text x="16" y="26" style="font-weight: 600">{TITLE}</text>',
    ]
    for number, (entrant, samples) in enumerate(bars):
        y, median = TOP + number * ROW_HEIGHT, statistics.median(samples)
        low, high = (LABEL_WIDTH + scale * pick(samples) for pick in (min, max))
        colour = "ours" if entrant.system == "ours" else "other"
        lines += [
            f'<text x="{LABEL_WIDTH - 8}" y="{y + 13}" text-anchor="end">{entrant.label}</text>',
            f'<rect class="{colour}" x="{LABEL_WIDTH}" y="{y}" width="{scale * median:.1f}" height="16"/>',
            f'<line x1="{low:.1f}" x2="{high:.1f}" y1="{y + 8}" y2="{y + 8}"/>',
            f'<text x="{high + 6:.1f}" y="{y + 13}">{median:.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
