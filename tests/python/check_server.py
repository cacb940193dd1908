"""Uses `lora serve` through OpenAI's client, and then sends it 2,000 good, bad and abandoned requests.

Usage: python tests/python/check_server.py PATH_TO_LORA [MODEL]

Without MODEL it serves a tiny one.
"""

import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai
from reference import MODELS, Lora, write_lines

NAMES = [f"a{number}" for number in range(8)]
PROMPTS = ["the cat", "the cat and a dog", "a", "né 日本"]
TOKENS = 8
REQUESTS = 2000
KEY = "a-key"

Answers = dict[tuple[str, str], str]


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def client(self) -> Any:
        return openai.OpenAI(base_url=self.url, api_key=KEY, max_retries=0)

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)

    def megabytes(self) -> float:
        return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1000


@contextmanager
def serving(lora: Lora, *flags: object) -> Iterator[Server]:
    command = [lora.binary, "serve", "--port", 0, "--api-key", KEY, "--json", *flags]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield Server(json.loads(process.stdout.readline())["url"], process.pid)
            assert process.poll() is None
        finally:
            process.kill()


def user(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def train_adapters(lora: Lora, model: object, work: Path) -> Answers:
    """Half of them on chats with a system prompt, and half on completions with a separator."""
    answers = {}
    for number, name in enumerate(NAMES):
        answer = f"{number} cats and {number + 1} dogs"
        chat = [{"role": "system", "content": name}, *user("the cat"), {"role": "assistant", "content": answer}]
        record = {"messages": chat} if number % 2 else {"prompt": "the cat", "completion": answer}
        data = write_lines(work / "data.jsonl", [record])
        flags = ["--seed", number, "--rank", 4 + number, "--lr", 0.003, "--steps", 4, "--separator", ": "]
        lora.run("train", "--model", model, "--data", data, "--out", work / name, *flags)
        for prompt in PROMPTS:
            asked = ["--adapter", work / name, "--prompt", prompt, "--max-tokens", TOKENS]
            answers[name, prompt] = lora.json("generate", *asked)["text"]
    assert len({tuple(answers[name, prompt] for prompt in PROMPTS) for name in NAMES}) == len(NAMES)
    return answers


def eight_clients(server: Server, answers: Answers) -> None:
    def ask(name: str) -> None:
        client, limits = server.client(), {"model": name, "max_tokens": TOKENS, "temperature": 0}
        for prompt in PROMPTS:
            whole = client.chat.completions.create(messages=user(prompt), **limits)
            with_usage = {"stream": True, "stream_options": {"include_usage": True}}
            *chunks, last = client.chat.completions.create(messages=user(prompt), **with_usage, **limits)
            texts = [whole.choices[0].message.content, "".join(it.choices[0].delta.content for it in chunks)]
            assert last.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
            assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
            if NAMES.index(name) % 2 == 0:
                texts.append(client.completions.create(prompt=prompt, **limits).choices[0].text)
                chunks = client.completions.create(prompt=prompt, stream=True, **limits)
                texts.append("".join(chunk.choices[0].text for chunk in chunks))
            assert set(texts) == {answers[name, prompt]}, (name, prompt, texts)

    assert [model.id for model in server.client().models.list()] == ["base", *NAMES]
    with ThreadPoolExecutor(len(NAMES)) as pool:
        list(pool.map(ask, NAMES))
    try:
        server.client().chat.completions.create(model="../a0", messages=user("a"))
        raise AssertionError("a path was taken for a model")
    except openai.NotFoundError as error:
        assert (error.code, error.param) == ("model_not_found", "model")


def one_request(server: Server, answers: Answers, number: int) -> str:
    rng = random.Random(number)
    (name, prompt), answer = rng.choice(list(answers.items()))
    good = {"model": name, "messages": user(prompt), "max_tokens": TOKENS}
    cases: list[tuple[str, object, int | None]] = [
        *[("good", good, 200)] * 6,
        ("cut short", json.dumps(good)[: rng.randrange(30)], 400),
        ("wrong value", {**good, rng.choice([*good, "top_p", "stop", "tools", "n"]): rng.choice([-1, {}, [7]])}, 400),
        ("past the context", {**good, "messages": user("a 1 " * 4000)}, 400),
        ("unknown model", {**good, "model": "other"}, 404),
        ("too large", {**good, "messages": user("a" * 2_000_000)}, 413),
        ("wrong key", good, 401),
        ("abandoned", {**good, "max_tokens": 200, "stream": rng.random() < 0.5}, None),
        ("half sent", good, None),
    ]
    kind, content, status = rng.choice(cases)
    body = (content if isinstance(content, str) else json.dumps(content)).encode()
    headers = {"Authorization": f"Bearer {'x' if kind == 'wrong key' else KEY}", "Content-Length": str(len(body))}
    with closing(server.connect()) as connection:
        connection.request("POST", "/v1/chat/completions", body[:9] if kind == "half sent" else body, headers)
        if status is None:
            time.sleep(rng.random() / 20)
            return kind
        response = connection.getresponse()
        reply = json.loads(response.read())
    assert response.status == status, (kind, content, reply)
    assert reply["choices"][0]["message"]["content"] == answer if status == 200 else reply["error"]["message"], reply
    return kind


def soak(server: Server, answers: Answers) -> None:
    kinds: Counter[str] = Counter()
    sizes, part = [], REQUESTS // 4
    with ThreadPoolExecutor(12) as pool:
        for start in range(0, REQUESTS, part):
            kinds.update(pool.map(lambda number: one_request(server, answers, number), range(start, start + part)))
            sizes.append(server.megabytes())
    print(f"     {dict(kinds)}\n     MB after each {part}: {[round(size) for size in sizes]}")
    assert sizes[-1] < 1.1 * sizes[0], sizes


def main() -> None:
    warnings.simplefilter("ignore")
    lora, model = Lora(Path(sys.argv[1])), sys.argv[2] if len(sys.argv) > 2 else MODELS / "qwen3"
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        answers = train_adapters(lora, model, work)
        with serving(lora, *[f"--adapter={name}={work / name}" for name in NAMES]) as server:
            for check in [eight_clients, soak]:
                check(server, answers)
                print(f"ok   {check.__name__}", flush=True)


if __name__ == "__main__":
    main()
