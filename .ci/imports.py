"""Checks that the files of lora-core import each other in one direction, and that its modules keep to their levels.

A name counts as an import of the file that defines it, whichever module re-exports it. A file and the modules around it
may import each other.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "lora-core" / "src"
# From the lowest, as in docs/code.md.
LEVELS = [
    "error setting atomic outputs hash spill terminal untrusted parallel ops shapes capture",
    "layers config",
    "model network manual",
    "records tokenizer format images audio adapter checkpoint registry",
    "heads",
    "tasks",
    "train generate serve export annotate arithmetic open results",
    "runs",
    "cli data declare vision prelude private",
]
LEVEL = {module: level for level, modules in enumerate(LEVELS) for module in modules.split()}

Names = tuple[str, ...]


def code(path: Path) -> str:
    text = re.split(r"^#\[cfg\(test\)\]\nmod tests", path.read_text(), flags=re.MULTILINE)[0]
    return re.sub(r"^\s*//.*$", "", text, flags=re.MULTILINE)


FILES: dict[Names, str] = {
    tuple(part for part in path.relative_to(SOURCE).with_suffix("").parts if part not in ("mod", "lib")): code(path)
    for path in sorted(SOURCE.rglob("*.rs"))
}


def leaves(tree: str) -> Iterator[Names]:
    """The paths in what follows `use`."""
    prefixes: list[Names] = [()]
    for text, end in re.findall(r"([^{},]*)([{},]|$)", tree):
        names = prefixes[-1] + tuple(re.findall(r"\w+", text.split(" as ")[0]))
        if end == "{":
            prefixes.append(names)
        elif text.strip():
            yield names
        if end == "}":
            prefixes.pop()


def imports(module: Names) -> list[Names]:
    return [names for tree in re.findall(r"\buse ([^;\"$]+);", FILES[module]) for names in leaves(tree)]


def defining_file(module: Names, names: Names) -> Names | None:
    """The file that defines what `names` means in `module`, or `None` for another crate's."""
    for position, name in enumerate(names):
        if name in ("crate", "super", "self"):
            module = {"crate": (), "super": module[:-1], "self": module}[name]
        elif module + (name,) in FILES:
            module += (name,)
        elif (found := next((it for it in imports(module) if it[-1] == name and it[0] != name), None)) is not None:
            return defining_file(module, found + names[position + 1 :])
        else:
            return module if position > 0 else None
    return module


def used_files(module: Names) -> set[Names]:
    body = re.sub(r"\buse [^;\"]+;|pub\(in [\w:]+\)", "", FILES[module])
    written = [tuple(path.split("::")) for path in re.findall(r"(?<![$\w:])\w+(?:::\w+)+", body)]
    # A module that is imported only to be written before a name stands for that name's file.
    found = (defining_file(module, names) for names in imports(module) + written)
    return {file for file in found if file is not None and file != module and file}


def main() -> None:
    graph = {module: used_files(module) for module in FILES if module}
    faults = [
        f"{'/'.join(module)} uses {'/'.join(used)}, which is on a higher level"
        for module, files in graph.items()
        for used in sorted(files)
        if LEVEL[used[0]] > LEVEL[module[0]]
    ]

    def has_children(module: Names) -> bool:
        return any(other[:-1] == module for other in FILES)

    among_files = {
        module: {it for it in files if module[: len(it)] != it and not (has_children(it) and is_only_a_list(it))}
        for module, files in graph.items()
    }
    among_modules: dict[Names, set[Names]] = {}
    for module, files in graph.items():
        among_modules.setdefault(module[:1], set()).update(it[:1] for it in files if it[0] != module[0])
    for edges in (among_files, among_modules):
        while True:
            try:
                TopologicalSorter(edges).prepare()
                break
            except CycleError as error:
                cycle = error.args[1][::-1]
                faults.append("a circle: " + " uses ".join("/".join(module) for module in cycle))
                edges[cycle[0]].remove(cycle[1])
    sys.exit("\n".join(faults) or None)


def is_only_a_list(module: Names) -> bool:
    """Whether a file defines nothing, and only names its modules and what they export."""
    return not re.search(r"\b(fn|struct|enum|trait|const|static|type)\b", FILES[module])


if __name__ == "__main__":
    main()
