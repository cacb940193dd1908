"""Six steps of real TRL on the tiny Llama, for each objective and form of record.

`python tests/python/trl_runs.py` writes tests/fixtures/preferences.
"""

import importlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers as hf
import trl
from reference import FIXTURES, MODELS, Options, load_base, load_decoder, random_adapter, write_lines

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
datasets.disable_progress_bars()
cpo, orpo = (importlib.import_module(f"trl.experimental.{name}") for name in ["cpo", "orpo"])
TRAINERS: dict[str, tuple[Any, Any, Options]] = {
    "dpo": (trl.DPOConfig, trl.DPOTrainer, {}),
    "kto": (trl.KTOConfig, trl.KTOTrainer, {}),
    "ipo": (trl.DPOConfig, trl.DPOTrainer, {"loss_type": ["ipo"]}),
    "simpo": (cpo.CPOConfig, cpo.CPOTrainer, {"loss_type": "simpo", "beta": 2.0, "cpo_alpha": 0.0}),
    "orpo": (orpo.ORPOConfig, orpo.ORPOTrainer, {}),
    "reward": (trl.RewardConfig, trl.RewardTrainer, {}),
}

MODEL, START = MODELS / "llama", FIXTURES / "peft" / "llama-start"
REWARD_START = FIXTURES / "preferences" / "reward-start"
LR, STEPS, SEED = 0.005, 6, 42
TOPICS = ["the sea", "a cat", "rain", "two old trees", "the moon", "bread", "a long road", "tea"]


def said(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def pair(index: int, form: str) -> Options:
    topic = TOPICS[index]
    prompt, good, bad = f"Tell me of {topic}.", f"I know {topic} well.", "I do not" + " know" * index
    if form == "texts":
        return {"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"}
    if form == "whole-texts":
        return {"chosen": f"{prompt} {good}", "rejected": f"{prompt} {bad}"}
    chat = (said("user", "Hi") + said("assistant", "Hello.")) * (index % 2) + said("user", prompt)
    chosen, rejected = said("assistant", good), said("assistant", bad)
    if form == "whole-chats":
        return {"chosen": chat + chosen, "rejected": chat + rejected}
    return {"prompt": chat, "chosen": chosen, "rejected": rejected}


def marked(index: int, form: str) -> Options:
    record, is_good = pair(index, form), index % 3 != 0
    return {"prompt": record["prompt"], "completion": record["chosen" if is_good else "rejected"], "label": is_good}


@dataclass(frozen=True)
class Case:
    objective: str
    form: str
    batch_size: int
    settings: tuple[tuple[str, float], ...] = ()

    @property
    def name(self) -> str:
        return f"{self.objective}-{self.form}"

    def given(self) -> list[Options]:
        return [(marked if self.objective == "kto" else pair)(index, self.form) for index in range(len(TOPICS))]

    def records(self) -> list[Options]:
        """In the order that TRL trains on. It shuffles KTO's once."""
        data = datasets.Dataset.from_list(self.given())
        return list(data.shuffle(seed=SEED) if self.objective == "kto" else data)

    def run(self) -> "Run":
        config, trainer, fixed = TRAINERS[self.objective]
        settings = {"per_device_train_batch_size": self.batch_size, **fixed, **dict(self.settings)}
        return run(config, trainer, self.given(), settings, self.model())

    def model(self) -> Any:
        if self.objective != "reward":
            return policy()
        base = load_base(hf.AutoModelForSequenceClassification, MODEL, num_labels=1)
        return peft.PeftModel.from_pretrained(base, REWARD_START, is_trainable=True)

    def flags(self) -> list[object]:
        kind = ["--task" if self.objective == "reward" else "--objective", self.objective]
        return [*kind, *(word for name, value in self.settings for word in (f"--{name.replace('_', '-')}", value))]


CASES = [Case("dpo", form, 3) for form in ["texts", "chats", "whole-texts", "whole-chats"]]
CASES += [Case("kto", form, 4) for form in ["texts", "chats"]]
# Those that `examples/` declares. They train on the files of DPO.
DECLARED = [
    Case("simpo", "texts", 3, (("simpo_gamma", 0.7),)),
    Case("simpo", "whole-texts", 3, (("beta", 0.5), ("cpo_alpha", 0.3))),
    Case("orpo", "texts", 3, (("beta", 0.4),)),
    Case("ipo", "chats", 3, (("beta", 0.5),)),
    Case("reward", "texts", 3),
    Case("reward", "chats", 3),
]


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, float]]
    trainer: Any


def policy() -> Any:
    """An adapter that has been trained, which TRL then takes as the reference."""
    return peft.PeftModel.from_pretrained(load_decoder(MODEL), START, is_trainable=True)


def run(
    config: Any, trainer: Callable[..., Any], records: list[Options], settings: Options, model: Any, **parts: Any
) -> Run:
    with tempfile.TemporaryDirectory() as out:
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "seed": SEED}
        plain |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "max_steps": STEPS}
        plain |= {"learning_rate": LR, "lr_scheduler_type": "constant", "weight_decay": 0.01}
        args = config(out, train_sampling_strategy="sequential", **plain, **settings)
        tokenizer, data = hf.AutoTokenizer.from_pretrained(MODEL), datasets.Dataset.from_list(records)
        if trainer in (cpo.CPOTrainer, orpo.ORPOTrainer):
            # These two would add a start token that the tokenizer does not, and that no prompt has in use.
            tokenizer.bos_token = None
        built = trainer(model, args=args, train_dataset=data, processing_class=tokenizer, **parts)
        built.remove_callback(hf.PrinterCallback)
        built.train()
    return Run(built.state.log_history[:STEPS], built)


def outcome(case: Case) -> Options:
    steps = case.run().steps
    numbers = {key: [round(step[key], 6) for step in steps] for key in ["loss", "grad_norm"]}
    return {"name": case.name, "batch_size": case.batch_size, **numbers}


def write_fixtures(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    base = load_base(hf.AutoModelForSequenceClassification, MODEL, num_labels=1)
    base.name_or_path = "llama"
    random_adapter(base, {"task_type": "SEQ_CLS", "target_modules": ["v_proj"]}).save_pretrained(
        REWARD_START, save_embedding_layers=False
    )
    (REWARD_START / "README.md").unlink()
    for case in CASES:
        write_lines(folder / f"{case.name}.jsonl", case.records())
    write_lines(folder / "expected.jsonl", map(outcome, CASES))
    declared = (
        {"data": f"dpo-{case.form}", "flags": " ".join(map(str, case.flags())), **outcome(case)} for case in DECLARED
    )
    write_lines(folder / "declared.jsonl", declared)


if __name__ == "__main__":
    write_fixtures(FIXTURES / "preferences")
