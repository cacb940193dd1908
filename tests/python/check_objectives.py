"""Follows real TRL step for step with each objective, and a reward model.

For GRPO, TRL is given the answers that `lora` sampled.

Usage: python tests/python/check_objectives.py PATH_TO_LORA [FILTER]
"""

import json
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import trl
from check_interop import Gaps, run_checks
from reference import Lora, Options, train_flags, write_lines
from safetensors.torch import load_file
from trl_runs import CASES, DECLARED, LR, MODEL, REWARD_START, START, STEPS, Case, Run, pair, policy, run

GENERATIONS, PROMPTS = 4, 2
# It keeps what it is given. Every answer to a prompt on rain gets the same reward.
REWARD = """
import json, sys
for line in sys.stdin:
    answer = json.loads(line)
    reward = 1 if "rain" in str(answer["prompt"]) else sum(answer["generated_ids"]) % 7 / 2
    print(json.dumps({**answer, "reward": reward}), file=open(sys.argv[1], "a"))
    print(reward)
"""


def lines(path: Path) -> list[Options]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(lora: Lora, records: list[Options], batch_size: int, work: Path, *flags: object) -> None:
    start = REWARD_START if "reward" in flags else START
    job = ["--model", MODEL, "--adapter", start, "--data", write_lines(work / "data.jsonl", records), *flags]
    lora.run("train", *job, "--out", work / "ours", *train_flags(LR, batch_size, STEPS))


def gaps(theirs: Run, work: Path, **names: str) -> Gaps:
    """The tolerance of steps is ten times that of one loss."""
    ours = lines(work / "ours" / "metrics.jsonl")
    for own, other in {"loss": "loss", "grad_norm": "grad_norm", **names}.items():
        pairs = zip(ours, theirs.steps, strict=True)
        yield f"{own} / 10", max(abs(left[own] - right[other]) for left, right in pairs) / 10
    weights = load_file(work / "ours" / "adapter_model.safetensors")
    expected = peft.get_peft_model_state_dict(theirs.trainer.model)
    yield "weights / 10", max((weights[name] - expected[name]).abs().max().item() for name in weights) / 10


def check_preferences(lora: Lora, case: Case, work: Path) -> Gaps:
    train(lora, case.records(), case.batch_size, work, *case.flags())
    with torch.enable_grad():
        theirs = case.run()
    names = {"kto": {"kl": "kl"}, "reward": {}}
    yield from gaps(theirs, work, **names.get(case.objective, {"margin": "rewards/margins"}))


def check_grpo(lora: Lora, form: str, beta: float, work: Path) -> Gaps:
    records = [{"prompt": pair(index, form)["prompt"]} for index in range(8)]
    program = shlex.join([sys.executable, "-S", "-c", REWARD, str(work / "answers.jsonl")])
    flags = ["--reward", f"program:{program}", "--generations", GENERATIONS, "--max-tokens", 48, "--beta", beta]
    train(lora, records, PROMPTS, work, *flags, *(["--format", "as-written"] if form == "texts" else []))
    waiting = lines(work / "answers.jsonl")
    given: list[Options] = []

    def replay(prompts: list[Any], trainer: Any) -> Options:
        given[:] = [waiting.pop(0) for _ in prompts]
        assert [answer["prompt"] for answer in given] == prompts
        tokenizer = trainer.processing_class
        chat = partial(tokenizer.apply_chat_template, add_generation_prompt=True)
        ids = [(chat if form == "chats" else tokenizer)(prompt)["input_ids"] for prompt in prompts]
        return {"prompt_ids": ids, "completion_ids": [answer["generated_ids"] for answer in given], "logprobs": None}

    def reward(**_: Any) -> list[float]:
        return [answer["reward"] for answer in given]

    settings = {"per_device_train_batch_size": GENERATIONS * PROMPTS, "num_generations": GENERATIONS, "beta": beta}
    settings |= {"shuffle_dataset": False, "disable_dropout": True}
    with torch.enable_grad():
        theirs = run(
            trl.GRPOConfig, trl.GRPOTrainer, records, settings, policy(), reward_funcs=reward, rollout_func=replay
        )
    yield from gaps(theirs, work, reward="reward")


def checks(lora: Lora) -> dict[str, Callable[[Path], Gaps]]:
    preferences: dict[str, Callable[[Path], Gaps]] = {
        case.name: partial(check_preferences, lora, case) for case in CASES + DECLARED
    }
    return preferences | {
        f"grpo-{form}": partial(check_grpo, lora, form, beta) for form, beta in [("texts", 0.0), ("chats", 0.3)]
    }


if __name__ == "__main__":
    sys.exit(run_checks(__doc__, checks))
