"""What is particular to the towers of Gemma and Qwen: their tensors' names, what they refuse, and their GGUF files.

Usage: python tests/python/check_towers.py PATH_TO_LORA [FILTER]
`llama-mtmd-cli` comes from the PATH.
"""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from check_interop import Gaps, load_merged, run_checks
from check_vision import Case
from llama_server import EXACT
from PIL import Image
from reference import CommandError, Lora
from safetensors.torch import load_file, save_file
from seeing import SEEING, Seeing, loss

# Other names than those that transformers saves, as what replaces the start of a name.
NAMES = {
    "gemma3, published": {"vision_tower.": "vision_tower.vision_model."},
    "gemma3, held": {
        "language_model.model.": "model.language_model.",
        "vision_tower.": "model.vision_tower.",
        "multi_modal_projector.": "model.multi_modal_projector.",
    },
    "gemma4-unified, held": {
        "model.vision_embedder.": "model.embed_vision.",
        "model.embed_vision.": "model.embed_vision.multimodal_embedder.",
    },
}
UNSUPPORTED: dict[str, dict[str, Any]] = {
    "gemma3": {"do_pan_and_scan": True},
    "gemma4": {"max_soft_tokens": 9},
    "qwen3_5": {"merge_size": 1},
}
# A width and a height that each family's processor leaves alone, since llama.cpp resizes in a way of its own.
# Qwen's also fits its table of positions, which some builds stretch otherwise than transformers.
KEPT_SIZES = {"gemma3": (24, 24), "gemma4": (56, 40), "gemma4-large": (28, 40), "qwen3_5": (24, 24)}
# llama.cpp looks GELU up in a table of f16, and cuts an image into patches in f16.
ROUNDING = 100


def with_adapted_tower(seeing: Seeing, base: Path, adapter: Path) -> Any:
    model = seeing.start(base, [seeing.tower, *filter(None, [seeing.connector])])
    model.save_pretrained(adapter)
    return model


def check_names(lora: Lora, seeing: Seeing, starts: dict[str, str], work: Path) -> Gaps:
    case, adapter, merged = Case(lora, seeing, work), work / "adapter", work / "merged"
    weights, pattern = case.base / "model.safetensors", "|".join(f"^{re.escape(start)}" for start in starts)
    renamed = {re.sub(pattern, lambda found: starts[found[0]], name): it for name, it in load_file(weights).items()}
    save_file(renamed, weights, {"format": "pt"})
    theirs = loss(with_adapted_tower(seeing, case.base, adapter), case.records()).item()
    yield "loss", abs(case.loss_here("--adapter", adapter) - theirs)
    lora.run("merge", "--model", case.base, "--adapter", adapter, "--out", merged, "--dtype", "f32")
    yield "merged", abs(loss(load_merged(seeing.family.kind, merged), case.records()).item() - theirs)


def check_refusal(lora: Lora, seeing: Seeing, settings: dict[str, Any], work: Path) -> Gaps:
    """An image gets an error that names the setting, and text is answered as before."""
    case = Case(lora, seeing, work)
    ask = partial(lora.json, "generate", "--model", case.base, "--prompt", "the cat", "--max-tokens", 8)
    before, file = ask()["text"], case.base / "processor_config.json"
    whole = json.loads(file.read_text())
    whole["image_processor"] |= settings
    file.write_text(json.dumps(whole))
    yield "text", float(ask()["text"] != before)
    try:
        message = str(ask("--image", case.data / case.rows[0]["images"][0]))
    except CommandError as error:
        message = str(error)
    yield "named", float(not all(key in message for key in settings))


def printed_embeddings(command: list[Any]) -> torch.Tensor:
    """Both ends of an image's first token, and the mean, deviation, least and greatest of all."""
    # On a busy machine its log can come out without them.
    for _attempt in range(5):
        done = subprocess.run(
            command, capture_output=True, env=os.environ | {"MTMD_DEBUG_EMBEDDINGS": "1"}, check=False
        )
        log = done.stderr.decode(errors="replace")
        printed, found, _ = log.partition("Token 0 (first 16 values)")[2].partition("sum=")
        if done.returncode != 0:
            break
        if found:
            return torch.tensor([float(number) for number in re.findall(r"-?\d+\.\d{6}(?!\.)", printed)])
    raise CommandError(log[-2000:])


def check_projector(lora: Lora, seeing: Seeing, size: tuple[int, int], work: Path) -> Gaps:
    """llama.cpp embeds an image as PEFT does."""
    base, adapter, out, image = work / "base", work / "adapter", work / "model.gguf", work / "image.png"
    processor = seeing.write(base)
    model = with_adapted_tower(seeing, base, adapter)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)).save(image)
    inputs = processor.image_processor([Image.open(image)], return_tensors="pt")
    given = {key: inputs[key] for key in ["pixel_values", "image_position_ids", "image_grid_thw"] if key in inputs}
    theirs = model.base_model.model.model.get_image_features(**given).pooler_output[0]
    # Some builds of llama.cpp normalise Gemma 4's tokens after the projection, and not before it.
    accepted = [theirs, *([torch.rms_norm(theirs, theirs.shape[1:])] if "image_position_ids" in given else [])]

    lora.run("export", "--model", base, "--adapter", adapter, "--out", out, "--dtype", "f32")
    files: list[Any] = ["--model", out, "--mmproj", work / "mmproj-model.gguf", "--image", image]
    flags = [
        "--prompt",
        "?",
        "--predict",
        "2",
        "--jinja",
        "--no-warmup",
        "--image-min-tokens",
        "1",
        "--verbose",
        *EXACT,
    ]
    own = printed_embeddings(["llama-mtmd-cli", *files, *flags])

    def gap(tokens: torch.Tensor) -> float:
        statistics = torch.stack([tokens.mean(), tokens.std(correction=0), tokens.min(), tokens.max()])
        return float((own - torch.cat([tokens[0, :16], tokens[0, -16:], statistics])).abs().max() / tokens.std())

    yield f"embeddings / {ROUNDING}", min(map(gap, accepted)) / ROUNDING


def checks(lora: Lora) -> dict[str, Any]:
    found: dict[str, Any] = {
        f"{name} names": partial(check_names, lora, SEEING[name.partition(",")[0]], it) for name, it in NAMES.items()
    }
    found |= {f"{name}, refusal": partial(check_refusal, lora, SEEING[name], it) for name, it in UNSUPPORTED.items()}
    found |= {f"{name}, llama.cpp": partial(check_projector, lora, SEEING[name], it) for name, it in KEPT_SIZES.items()}
    return found


if __name__ == "__main__":
    sys.exit(run_checks(__doc__, checks))
