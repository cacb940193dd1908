"""Writes tests/fixtures/trainer/steps.json: a toy adapter trained by torch's AdamW on transformers' schedules."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from transformers import get_scheduler

EXAMPLES, BATCH, STEPS, SCALE = 10, 4, 8, 1.5
CASES: list[dict[str, Any]] = [
    {"schedule": "constant", "warmup": 0, "weight_decay": 0.0, "clip": 0.0},
    {"schedule": "constant", "warmup": 3, "weight_decay": 0.0, "clip": 1.0},
    {"schedule": "linear", "warmup": 2, "weight_decay": 0.3, "clip": 0.5},
    {"schedule": "cosine", "warmup": 1, "weight_decay": 0.1, "clip": 0.05},
]


def pattern(shape: tuple[int, ...], offset: int) -> torch.Tensor:
    """The same exact values as `pattern` in tests/tests/runs/toy.rs."""
    return torch.tensor([((index * 37 + offset * 11) % 23 - 11) / 16 for index in range(math.prod(shape))]).view(shape)


def train(case: dict[str, Any]) -> dict[str, Any]:
    inputs, targets = pattern((EXAMPLES, 4), 1), pattern((EXAMPLES, 3), 2)
    first, second = pattern((5, 4), 3), pattern((3, 5), 4)
    factors = [pattern(shape, 5 + n).requires_grad_() for n, shape in enumerate([(2, 4), (5, 2), (2, 5), (3, 2)])]
    optimizer = torch.optim.AdamW(factors, lr=0.02, weight_decay=case["weight_decay"])
    name = case["schedule"].replace("constant", "constant_with_warmup")
    schedule = get_scheduler(name, optimizer, case["warmup"], STEPS)
    steps = []
    for step in range(STEPS):
        start = step % math.ceil(EXAMPLES / BATCH) * BATCH
        hidden = (inputs[start : start + BATCH] @ (first + SCALE * factors[1] @ factors[0]).T).tanh()
        outputs = hidden @ (second + SCALE * factors[3] @ factors[2]).T
        loss = torch.nn.functional.mse_loss(outputs, targets[start : start + BATCH])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(factors, case["clip"] or math.inf)
        steps.append({"loss": loss.item(), "lr": schedule.get_last_lr()[0], "grad_norm": norm.item()})
        optimizer.step()
        schedule.step()
    return {**case, "steps": steps, "weights": torch.cat([factor.flatten() for factor in factors]).tolist()}


if __name__ == "__main__":
    path = Path(__file__).parents[1] / "fixtures" / "trainer" / "steps.json"
    path.write_text("[\n" + ",\n".join(json.dumps(train(case)) for case in CASES) + "\n]\n")
