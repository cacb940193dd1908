"""Follows the README and each guide in an empty folder, with nothing but that page.

python tests/docs/guides.py LORA [FILTER ...]            on tiny models, as CI does
python tests/docs/guides.py LORA [FILTER ...] --update   on the real ones, and writes the outputs and pictures

Each `sh` block runs, and a `text` block right after it is its output. A `rust` block that starts with a file's name
is that file.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pictures import photograph_report

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
BLOCK = re.compile(
    r"^```(?:rust,ignore\n// (?P<file>\S+)\n(?P<code>.*?)|sh\n(?P<script>.*?))^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
TINY_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "qwen3",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "roberta",
}
# Lines of progress and on the machine, which the pages leave out.
LEFT_OUT = re.compile(r"^(Step|Model|Adapter|Precision|Memory|Plan|Try|Format) .*\n", re.MULTILINE)
EARLIER_SCORE = re.compile(r"^Held out .* after step \d+\n(?=Held out)", re.MULTILINE)
END = "end of the block"


def on_tiny_models(script: str, folder: Path) -> str:
    for real, tiny in TINY_MODELS.items():
        if not (folder / tiny).exists():
            shutil.copytree(ROOT / "tests" / "fixtures" / "models" / tiny, folder / tiny)
            if tiny == "llama":
                config = json.loads((folder / tiny / "config.json").read_text())
                (folder / tiny / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
        script = script.replace(real, str(folder / tiny))
    return script.replace(" --image-size 512", "")


def with_built_libraries(script: str, built: Path) -> str:
    """Has rustc take cargo's place, which would build every dependency again for each guide."""
    messages = [json.loads(line) for line in built.read_text().splitlines()]
    crates = {"lora_core", "lora_models", "candle_core", "candle_nn"}
    files = [(it["target"]["name"], file) for it in messages for file in it.get("filenames", [])]
    flags = [f"--extern={name}={file}" for name, file in files if name in crates and file.endswith(".rlib")]
    flags += [f"-L{path}" for it in messages for path in it.get("linked_paths", [])]
    flags += [f"-Ldependency={ROOT / 'target' / 'debug' / 'deps'}", "--edition=2024", "src/main.rs"]
    rustc = f"CARGO_MANIFEST_DIR=$PWD rustc {shlex.join(flags)}"
    script = re.sub(r"cargo run -q --release( --)?", lambda _: f"{rustc} && ./main", script)
    return script.replace("cargo rustc -q --profile check --", rustc)


def as_script(block: re.Match[str]) -> str:
    if block["file"]:
        return f"cat > {block['file']} <<'END OF FILE'\n{block['code']}END OF FILE\n"
    return block["script"]


def follow(blocks: list[re.Match[str]], lora: Path, scratch: Path, is_tiny: bool, built: Path | None) -> list[str]:
    """The output of each block. They share one shell, as they would for a reader."""
    for name in ["bin", "folder"]:
        (scratch / name).mkdir()
    (scratch / "bin" / "lora").symlink_to(lora)
    script = "".join(f"{as_script(block)}echo {END}\n" for block in blocks)
    if "cargo init" in script:
        shutil.copy(ROOT / "Cargo.lock", scratch / "folder")
    script = with_built_libraries(script, built) if built else script
    variables = {"PATH": f"{scratch / 'bin'}:{os.environ['PATH']}", "CLONE": str(ROOT), "RUSTFLAGS": ""}
    # The programs are small, so building them unoptimised takes less time in all.
    variables |= {"CARGO_TARGET_DIR": str(ROOT / "target" / "guides"), "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0"}
    command = ["bash", "-ec", on_tiny_models(script, scratch) if is_tiny else script]
    with (scratch / "log").open("w") as log:
        shell = subprocess.Popen(
            command, cwd=scratch / "folder", env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
        )
        status = shell.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGTERM)
    printed = (scratch / "log").read_text(errors="replace")
    if status != 0:
        raise RuntimeError(printed[-3000:])
    return printed.split(f"{END}\n")[:-1]


def with_outputs(page: str, blocks: list[re.Match[str]], outputs: list[str]) -> str:
    for block, output in reversed(list(zip(blocks, outputs, strict=True))):
        if block["output"] is not None:
            shown = EARLIER_SCORE.sub("", LEFT_OUT.sub("", output)).rstrip("\n") + "\n"
            page = page[: block.start("output")] + shown + page[block.end("output") :]
    return page


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lora", type=Path)
    parser.add_argument("filter", nargs="*", default=[""])
    parser.add_argument("--update", action="store_true")
    parser.add_argument("--built", type=Path, help="cargo's JSON messages from building the tests, to save a build")
    arguments, failures = parser.parse_args(), 0
    for path in [path for path in PAGES if any(part in path.name for part in arguments.filter)]:
        page, start = path.read_text(), time.monotonic()
        blocks = list(BLOCK.finditer(page))
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outputs = follow(blocks, arguments.lora.resolve(), Path(scratch), not arguments.update, arguments.built)
            except RuntimeError as error:
                print(f"FAIL {path.name}:\n{error}", flush=True)
                failures += 1
                continue
            if arguments.update:
                path.write_text(with_outputs(page, blocks, outputs))
                if "pictures/report.png" in page:
                    photograph_report(next(Path(scratch).glob("folder/*/report.html")))
        print(f"ok   {path.name}: {len(blocks)} blocks in {time.monotonic() - start:.0f} s", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
