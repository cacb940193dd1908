"""Times `lora serve` and llama.cpp's server with one client, and with eight that each use an adapter of their own.

`lora serve` is also timed with a JSON schema.

Usage: python tests/bench/serving.py [--llama-server PATH] [--repeats N]
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from measure import ADAPTER, SMOL, build_lora, lora_train, processor_name, run, write_tokens

CLIENTS = 8
TOKENS = 128
LEAST_GAIN = 3
STORY = "Once upon a time, in a small town by the sea, there lived an old fisherman who told a long story every night."
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}}
# No answer to it ends before its limit.
SCHEMA = {"type": "array", "minItems": 20, "items": {"type": "object", "properties": PERSON, "required": list(PERSON)}}


@contextmanager
def server(command: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*command, "--port", str(port)], stdout=quiet, stderr=quiet) as process:
        try:
            url = f"http://127.0.0.1:{port}/v1/completions"
            while process.poll() is None and not answers(url):
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def post(url: str, body: dict[str, Any]) -> int:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return int(json.load(response)["usage"]["completion_tokens"])


def answers(url: str) -> bool:
    try:
        return post(url, {"model": "base", "prompt": "a", "max_tokens": 2}) > 0
    except OSError:
        return False


def speed(url: str, name: str, clients: int, repeat: int) -> float:
    """New tokens a second over the whole wait, prompts included. No prompt starts as an earlier one did."""

    def ask(client: int) -> int:
        adapter: dict[str, Any] = (
            {"lora": [{"id": client, "scale": 1.0}]} if "llama" in name else {"model": f"a{client}"}
        )
        if "schema" in name:
            adapter["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        prompt = f"{repeat}{clients}{client}{int('schema' in name)}. {STORY}"
        return post(url, {**adapter, "prompt": prompt, "max_tokens": TOKENS, "temperature": 0})

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, range(clients))) / (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", help="a build of it for this processor")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--lora", help="a built `lora`, instead of `cargo build --release`")
    arguments = parser.parse_args()
    lora = arguments.lora or build_lora()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        work = Path(folder)
        data, adapters = write_tokens(work / "data.jsonl", [(4, 12)]), [work / f"a{it}" for it in range(CLIENTS)]
        for seed, out in enumerate(adapters):
            lora_train(lora, ["--model", SMOL, "--data", str(data), *ADAPTER, "--steps=1", f"--seed={seed}"], out)
        commands = {"lora serve": [lora, "serve", *[f"--adapter={out}" for out in adapters]]}
        if arguments.llama_server:
            run([lora, "export", "--model", SMOL, "--out", f"{work}/base.gguf"])
            for out in adapters:
                run([lora, "export", "--adapter", str(out), "--adapter-only", "--out", f"{out}.gguf"])
            threads, loras = str(len(os.sched_getaffinity(0))), ",".join(f"{out}.gguf" for out in adapters)
            limits = ["-t", threads, "-np", str(CLIENTS), "-c", str(CLIENTS * 512), "--lora-init-without-apply"]
            commands["llama-server"] = [arguments.llama_server, "-m", f"{work}/base.gguf", "--lora", loras, *limits]
        urls = {name: running.enter_context(server(command)) for name, command in commands.items()}
        urls["lora serve with a schema"] = urls["lora serve"]
        speeds: dict[tuple[str, int], list[float]] = {(name, count): [] for count in [1, CLIENTS] for name in urls}
        for repeat in range(arguments.repeats):
            for (name, clients), found in speeds.items():
                found.append(speed(urls[name], name, clients, repeat))
    for (name, clients), found in speeds.items():
        each = ", ".join(f"{value:.1f}" for value in found)
        print(f"{name}, {clients} at once: {statistics.median(found):.1f} tokens/s ({each})")
    gain = statistics.median(speeds["lora serve", CLIENTS]) / statistics.median(speeds["lora serve", 1])
    print(
        f"On {processor_name()}, {CLIENTS} clients get {gain:.2f} times one client's rate; the target is {LEAST_GAIN}"
    )
    return 0 if gain >= LEAST_GAIN else 1


if __name__ == "__main__":
    sys.exit(main())
