"""Checks reasoning, tool calls, schemas and embeddings with real chat templates, transformers and OpenAI's client.

Usage: python tests/python/check_answers.py PATH_TO_LORA [--real]

It runs one of `cargo test`'s tests on the templates that TRL ships. `--real` adds SmolLM3's template and two rounds of
calls, and takes SmolLM2-135M-Instruct and MiniLM for the tiny models.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, Literal

import jsonschema
import pydantic
import torch
import transformers as hf
from check_server import serving, user
from huggingface_hub import hf_hub_download
from reference import FIXTURES, MODELS, Lora, load_base, write_lines
from sentence_transformers import SentenceTransformer
from trl import chat_template_utils

# Each with TRL's name for its `response_template`, where it has one.
TEMPLATES = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_thinking_2507"], "qwen3_template"),
    **dict.fromkeys(["qwen3_5_nothink", "qwen3_5_think", "qwen3_8"], "qwen3_5_template"),
    **dict.fromkeys(["gemma4_v5", "gemma4_v10"], "gemma4_template"),
    **dict.fromkeys(["llama3_1", "llama3_2"], "llama3_template"),
    **dict.fromkeys(["mistral_v3", "mistral_medium_3_5", "phi3_5", "phi4", "phi4_mini"], ""),
}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "c"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "wx", "description": "Weather", "parameters": CITY}}]
SCHEMAS: list[dict[str, Any]] = json.loads((FIXTURES / "data" / "schemas.json").read_text())


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_tame: bool
    legs: int = pydantic.Field(ge=0, le=8)


def parses_as_transformers(work: Path, real: bool) -> None:
    for name in TEMPLATES:
        shutil.copy(str(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")), work)
    if real:
        shutil.copy(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"), work / "smollm3.jinja")
    test = ["cargo", "test", "--quiet", "--test", "data", "a_message_is_parsed_back"]
    subprocess.run(test, env=os.environ | {"LORA_REAL_TEMPLATES": str(work)}, cwd=FIXTURES.parents[1], check=True)
    for name, response_template in [it for it in TEMPLATES.items() if it[1]]:
        tokenizer: Any = hf.AutoTokenizer.from_pretrained(work / name)
        tokenizer.response_template = getattr(chat_template_utils, response_template)
        for case in map(json.loads, (work / name / "cases.jsonl").read_text().splitlines()):
            theirs = tokenizer.parse_response(case["ids"], prefix=case["prompt"], tools=case["tools"])
            calls = [call["function"] for call in theirs.get("tool_calls", [])]
            message = [theirs.get("reasoning_content") or None, theirs.get("content", "").strip(), calls]
            # It knows of no reasoning in Llama 3.
            assert message == case["message"] or ("llama" in name and case["message"][0]), (
                name,
                message,
                case["message"],
            )


def tool_round(lora: Lora, model: Path) -> None:
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "wx", "arguments": {"city": "Oslo"}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "2"}]
    messages = [*user("a"), *turns, {"role": "assistant", "content": "two"}]
    data, out = write_lines(model / "calls.jsonl", [{"messages": messages, "tools": TOOLS}]), model.with_name("calls")
    flags = ["--target", "all-linear,lm_head", "--lr", 0.01, "--steps", 90, "--overwrite"]
    lora.run("train", "--model", model, "--data", data, "--out", out, *flags)
    with serving(lora, "--adapter", out) as server:
        chat, asked = server.client().chat.completions, {"model": "calls", "tools": TOOLS, "max_tokens": 99}
        with chat.stream(messages=user("a"), **asked) as stream:
            choices = stream.get_final_completion().choices
        for choice in choices + [
            chat.create(messages=user("a"), tool_choice=it, **asked).choices[0] for it in ["required", "auto"]
        ]:
            assert choice.finish_reason == "tool_calls" and not choice.message.content, choice
            [made] = choice.message.tool_calls
            assert (made.function.name, json.loads(made.function.arguments)) == ("wx", {"city": "Oslo"})
        result = {"role": "tool", "tool_call_id": made.id, "content": "2"}
        assert chat.create(messages=[*user("a"), choice.message, result], **asked).choices[0].message.content == "two"


def log_probs(client: Any, model: Path | str) -> None:
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(model)
    peer, asked = load_base(hf.AutoModelForCausalLM, model), {"messages": user("the cat"), "max_tokens": 8}
    prompt = tokenizer.apply_chat_template(user("the cat"), add_generation_prompt=True, return_tensors="pt")
    theirs = peer.generate(
        **prompt, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    asked |= {"model": "base", "logprobs": True, "top_logprobs": 5}
    ours, gap = client.chat.completions.create(**asked).choices[0].logprobs.content, 0.0
    for token, logits in zip(ours, theirs.logits, strict=True):
        found = torch.tensor([token.logprob, *[it.logprob for it in token.top_logprobs]])
        gap = max(gap, (found - logits[0].log_softmax(0).topk(5).values[[0, 0, 1, 2, 3, 4]]).abs().max().item())
    chunks = client.chat.completions.create(stream=True, **asked)
    assert gap < 1e-4 and [it for chunk in chunks for it in chunk.choices[0].logprobs.content] == ours, gap
    print(f"     log-probabilities within {gap:.1e}")


def schemas(client: Any, each: int) -> None:
    pet = client.chat.completions.parse(model="base", messages=user("A pet?"), response_format=Pet)
    assert isinstance(pet.choices[0].message.parsed, Pet)
    reasons = []
    for schema in SCHEMAS:
        form = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        asked = {"messages": user("Describe an order from a pet shop, as JSON."), "response_format": form}
        reply = client.chat.completions.create(model="base", temperature=1, seed=0, n=each, max_tokens=160, **asked)
        reasons += [choice.finish_reason for choice in reply.choices]
        for choice in [it for it in reply.choices if it.finish_reason != "length"]:
            jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())
    assert reasons.count("stop") > len(reasons) / 3
    print(f"     {reasons.count('stop')} answers are valid, and {reasons.count('length')} say that they were cut")


def mixed_clients(client: Any) -> None:
    """Each of 64 gets beside the others what it gets alone."""

    def ask(seed: int) -> Any:
        rng = random.Random(seed)
        features: list[dict[str, Any]] = [
            {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": rng.choice(SCHEMAS)}}},
            {"logprobs": True, "top_logprobs": 3},
            {"logit_bias": {str(rng.randrange(50, 90)): 4}},
            {"n": 2},
            {"reasoning_effort": rng.choice(["none", "high"])},
            {"tools": TOOLS, "tool_choice": rng.choice(["auto", "required"]), "parallel_tool_calls": False},
        ]
        asked = {key: value for feature in features if rng.random() < 0.4 for key, value in feature.items()}
        messages = [{"role": "developer", "content": "Be brief."}, *user(f"the cat {seed % 9}")]
        reply = client.chat.completions.create(model="base", messages=messages, max_tokens=24, **asked)
        without_ids = {"message": {"tool_calls": {"__all__": {"id"}}}}
        return [choice.model_dump(exclude=without_ids) for choice in reply.choices]

    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(ask, range(64))) == list(map(ask, range(64)))


def embeddings(lora: Lora, model: Path | str) -> None:
    texts, peer = ["the film is good", "a bad ending, no music", "né 日本"], SentenceTransformer(str(model)).float()
    with serving(lora, "--model", model) as server:
        ours = torch.tensor([it.embedding for it in server.client().embeddings.create(model="base", input=texts).data])
    gap = (ours - peer.encode(texts, convert_to_tensor=True)).abs().max().item()
    assert gap < 1e-4, gap
    print(f"     embeddings within {gap:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lora", type=Path, help="the lora binary")
    parser.add_argument("--real", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    lora, real = Lora(arguments.lora), arguments.real
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        parses_as_transformers(work, real)
        print("ok   parsed back, as transformers parses", flush=True)
        for name in ["gemma4_v5", *["qwen3", "qwen3_5_nothink"] * real]:
            tool_round(lora, work / name)
            print(f"ok   a round of calls with {name}", flush=True)
        model = "HuggingFaceTB/SmolLM2-135M-Instruct" if real else MODELS / "qwen3"
        with serving(lora, "--model", model) as server:
            schemas(server.client(), 20 if real else 2)
            log_probs(server.client(), model)
        short = FIXTURES / "data" / "templates" / "answers" / "json.jinja"
        with serving(lora, "--model", model, "--chat-template", short) as server:
            mixed_clients(server.client())
        print("ok   schemas, log-probabilities and 64 clients", flush=True)
        embeddings(lora, "sentence-transformers/all-MiniLM-L6-v2" if real else MODELS / "mpnet")


if __name__ == "__main__":
    main()
