"""Checks the manual's links and words, and that its generated files are current.

python tests/docs/pages.py LORA [--update]
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from pictures import DOCS, speed_chart

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
# Private words for things that the field has named.
PRIVATE_WORDS = re.compile(
    r"shared starts?|as (it|the \w+) was trained|\blessons?\b|\bslopes?\b|\bproducts?\b|\bdoubts?\b|several labels"
    r"|\bsounds?\b|\bclips\b|\ba clip\b|\btagg(er|ing)\b(?!`)|\bthe works?\b",
    re.IGNORECASE,
)
FLAG = re.compile(r"^ {2,6}(?:-\w, )?((?:--|<|\[[A-Z])\S+(?: <\S+)?)(.*(?:\n {8,}\S.*)*)", re.MULTILINE)


def helps(lora: str) -> dict[str, str]:
    def of(*command: str) -> str:
        return subprocess.run([lora, *command, "--help"], capture_output=True, text=True, check=True).stdout

    names = re.findall(r"^  ([a-z]+) ", of().split("Commands:")[1].split("\n\n")[0], re.MULTILINE)
    return {name: of(name) for name in names if name != "help"}


def flags_page(all_helps: dict[str, str]) -> str:
    """Each flag is described where it first comes up."""
    page = "# Flags\n\n<!-- Written by tests/docs/pages.py from `lora COMMAND --help`. -->\n"
    seen = {"--help"}
    for name, text in sorted(all_helps.items(), key=lambda item: item[0] != "train"):
        flags = {flag: " ".join(words.split()) for flag, words in FLAG.findall(text.split("\nExample")[0])}
        page += f"\n## `lora {name}`\n\n{text.splitlines()[0]}.\n\n"
        for flag, words in flags.items():
            if flag not in seen:
                words = re.sub(r"([<|*_])", r"\\\1", words)
                page += f"- `{flag}` {words}\n"
        known = [flag.split()[0] for flag in flags if flag in seen - {"--help", "--json", "--threads <N>"}]
        listed = "those of `train`" if name == "sweep" else f"`{','.join(known)}`".replace(",", "`,`")
        page += f"- As above: {listed.replace('`,`', '`, `')}\n" if known else ""
        seen |= set(flags)
    return re.sub(r"\n{3,}", "\n\n", page).rstrip() + "\n"


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def faults(all_helps: dict[str, str]) -> Iterator[str]:
    linked = set()
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = (page.parent / file).resolve() if file else page
            linked |= {target} if page == PAGES[0] else set()
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page.name}: {file}#{anchor} leads nowhere"
    yield from (f"the README does not link {page.name}" for page in PAGES[1:] if page not in linked)
    for name, text in ({page.name: prose(page) for page in PAGES} | all_helps).items():
        yield from (f"{name}: use the field's word for {found[0]!r}" for found in PRIVATE_WORDS.finditer(text))


def main() -> int:
    all_helps, found = helps(sys.argv[1]), []
    for path, content in {DOCS / "flags.md": flags_page(all_helps), DOCS / "pictures/speed.svg": speed_chart()}.items():
        if "--update" in sys.argv:
            path.write_text(content)
        elif path.read_text() != content:
            found.append(f"{path.name} is out of date; pass --update")
    found += faults(all_helps)
    print("\n".join(found) or f"{len(PAGES)} pages are in order")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
