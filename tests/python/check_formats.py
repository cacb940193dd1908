"""Checks that an adapter's prompt format reaches transformers, PEFT and llama.cpp.

Usage: python tests/python/check_formats.py PATH_TO_LORA [FILTER]
llama-server is looked for on the PATH.
"""

import contextlib
import io
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import transformers as hf
from check_families import with_tokenizer
from check_interop import Gaps, run_checks
from families import FAMILIES
from llama_server import llama_server
from reference import DECODERS, FIXTURES, MODELS, Lora, train_flags, write_lines

QUESTION, ANSWER = "the {{ cat }} é", "a dog"
AWKWARD = 'it\'s {{ 1 }} "{% if" %} {# é\n'
# Each format's record and flags.
FORMATS: dict[str, tuple[dict[str, str], list[str]]] = {
    "chat": ({}, []),
    "system": ({}, ["--system", AWKWARD + "\\"]),
    "separator": ({}, ["--separator", AWKWARD]),
    "line break": ({"prompt": QUESTION + "\n"}, []),
    "space": ({"completion": " " + ANSWER}, []),
    "plain system": ({}, ["--format", "plain", "--system", AWKWARD]),
}
STYLES = {"chatml": "llama", "headers": "llama3", "brackets": "mistral"}


def loss_after(lora: Lora, adapter: Path, prompt: list[int], whole: list[int]) -> float:
    record = {"input_ids": whole, "labels": [-100] * len(prompt) + whole[len(prompt) :]}
    data = write_lines(adapter.with_name("ids.jsonl"), [record])
    return float(lora.json("eval", "--adapter", adapter, "--data", data)["loss"])


def check_template(lora: Lora, style: str, name: str, work: Path) -> Gaps:
    """The loss on the tokens of the exported template is that of training only if they are the same."""
    base, adapter, merged, file = (work / it for it in ["base", "adapter", "merged", "model.gguf"])
    shutil.copytree(MODELS / STYLES[style], base)
    shutil.copytree(FIXTURES / "data" / "tokenizers" / style, base, dirs_exist_ok=True)
    fields, flags = FORMATS[name]
    data = write_lines(work / "data.jsonl", [{"prompt": QUESTION, "completion": ANSWER} | fields])
    lora.run("train", "--model", base, "--data", data, "--out", adapter, *flags, *train_flags(0.02, 1, 2))
    lora.run("merge", "--adapter", adapter, "--out", merged)
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(merged)
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True).input_ids
    whole, trained = (
        tokenizer.apply_chat_template(chat).input_ids,
        lora.json("eval", "--adapter", adapter, "--data", data),
    )
    # A plain answer is tokenised apart from its prompt.
    if "--system" not in flags or "plain" in flags:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
        yield "answer", float(ANSWER + tokenizer.eos_token not in text and "<|eot_id|>" not in text)
    if whole[: len(prompt)] == prompt:
        yield "loss", abs(loss_after(lora, adapter, prompt, whole[: len(prompt) + trained["tokens"]]) - trained["loss"])
    else:
        shown = lora.json("eval", "--adapter", adapter, "--data", data, "--dry-run")
        yield "length", abs(shown["tokens"] - shown["supervised"] - len(prompt))

    # llama.cpp puts a space after each special token of a SentencePiece chat.
    if style == "brackets" and name in ["chat", "system"]:
        return
    lora.run("export", "--adapter", adapter, "--out", file, "--dtype", "f32")
    with llama_server(Path(shutil.which("llama-server") or "").parent, "-m", file) as ask:
        text = ask("/apply-template", {"messages": chat[:1]})["prompt"]
        yield "llama.cpp", float(ask("/tokenize", {"content": text, "add_special": True})["tokens"] != prompt)


def check_snippet(lora: Lora, name: str, from_gguf: bool, work: Path) -> Gaps:
    base, adapter = work / "base", work / "adapter"
    FAMILIES[name].write(base) if name in FAMILIES else shutil.copytree(MODELS / name, base)
    if name != "t5":
        with_tokenizer(base)
    model = work / "base.gguf" if from_gguf else base
    if from_gguf:
        lora.run("export", "--model", base, "--out", model, "--dtype", "f32")
    data = write_lines(work / "data.jsonl", [{"prompt": "Your question", "completion": "the cat sat"}])
    flags = [] if name == "t5" else [["--system", AWKWARD], ["--separator", AWKWARD + "```"]][len(name) % 2]
    lora.run("train", "--model", model, "--data", data, "--out", adapter, *flags, *train_flags(0.03, 1, 8))
    code = (adapter / "README.md").read_text().split("```python")[1].split("```")[0]
    names: dict[str, Any] = {"folder": str(adapter), "base": str(base)}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(code.replace("max_new_tokens=256", "max_new_tokens=8"), names)
    asking = ["generate", "--prompt", "Your question", "--max-tokens", 8]
    # Bytes that are no text are compared by no one.
    ours, theirs = (
        it.replace("\ufffd", "").strip() for it in [lora.json(*asking, "--adapter", adapter)["text"], names["answer"]]
    )
    yield "answer", float(ours != theirs)
    unloaded = [key for key, value in names["model"].named_parameters() if "lora_B" in key and not value.any()]
    yield "loaded", float(len(unloaded))


def check_phi3(lora: Lora, work: Path) -> Gaps:
    """Its checkpoints name Llama's tokenizer class, which transformers disregards."""
    base = work / "base"
    shutil.copytree(MODELS / "phi3", base)
    shutil.copytree(FIXTURES / "data" / "tokenizers" / "llama-class", base, dirs_exist_ok=True)
    (base / "chat_template.jinja").write_text("{% for it in messages %}<s>{{ it.content }}</s>\n{% endfor %}")
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog"}]
    shown = lora.json(
        "eval", "--model", base, "--data", write_lines(work / "a.jsonl", [{"messages": chat}]), "--dry-run"
    )
    counts = []
    for model_type in ["llama", "phi3"]:
        config = json.loads((MODELS / model_type / "config.json").read_text())
        (base / "config.json").write_text(json.dumps(config))
        tokenizer: Any = hf.AutoTokenizer.from_pretrained(base)
        counts.append(len(tokenizer.apply_chat_template(chat).input_ids))
    yield "tokens", abs(shown["tokens"] - counts[1])
    yield "unlike Llama's", float(counts[0] == counts[1])


def checks(lora: Lora) -> dict[str, Any]:
    families = {(it.model_type, it.whole is None): name for name, it in reversed(FAMILIES.items())}
    names = dict.fromkeys([*DECODERS, "t5", *families.values()])
    return (
        {f"template, {it}, {name}": partial(check_template, lora, it, name) for it in STYLES for name in FORMATS}
        | {f"snippet, {name}": partial(check_snippet, lora, name, False) for name in names}
        | {f"snippet, {name} as GGUF": partial(check_snippet, lora, name, True) for name in names if "qwen3_5" in name}
        | {"Phi-3's tokens": partial(check_phi3, lora)}
    )


if __name__ == "__main__":
    sys.exit(run_checks(__doc__, checks))
