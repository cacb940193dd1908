"""The manual's pictures: a run's report as a browser shows it, and the chart of speeds."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
LEFT, ROW, WIDEST = 250, 24, 400


def photograph_report(report: Path) -> None:
    """Needs `chromium` on the path."""
    with tempfile.TemporaryDirectory() as profile:
        flags = ["--headless", *QUIET.split(), "--disable-sync", f"--user-data-dir={profile}", "--hide-scrollbars"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        flags += ["--window-size=1000,1480", f"--screenshot={DOCS / 'pictures' / 'report.png'}"]
        subprocess.run(["chromium", *flags, report.as_uri()], check=True, capture_output=True)


def speed_chart() -> str:
    """Of the first table of docs/performance.md."""
    table = (DOCS / "performance.md").read_text().split("## With bf16")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (\S+) \| ([^|]+) \|[^|]+\| \*\*([\d.]+)×", table, re.MULTILINE)
    scale, height = WIDEST / max(float(ratio) for *_, ratio in rows), ROW * len(rows) + 56
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" style="font: 13px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="22" font-weight="bold">Training speed beside PEFT and TRL in bf16, on Zen 5</text>',
    ]
    for index, (name, model, ratio) in enumerate(rows):
        top, width = 40 + ROW * index, float(ratio) * scale
        parts.append(f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{model}, {name}</text>')
        parts.append(f'<rect x="{LEFT}" y="{top}" width="{width:.0f}" height="17" fill="#2563eb"/>')
        parts.append(f'<text x="{LEFT + width + 6:.0f}" y="{top + 13}">{ratio}×</text>')
    parts.append(f'<path d="M{LEFT + scale:.0f} 34V{height - 16}" stroke="#ea580c" stroke-dasharray="4"/>')
    parts.append(f'<text x="{LEFT + scale:.0f}" y="{height - 3}" text-anchor="middle" fill="#ea580c">the peer</text>')
    return "\n".join([*parts, "</svg>\n"])
