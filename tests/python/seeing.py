"""Tiny random models that see, with their processors, and how PEFT trains them on records with images.

Run as a script, it writes the one that `cargo test` uses to tests/fixtures/models, and its records and PEFT's results
to tests/fixtures/vision.
"""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import torch
import transformers as hf
from families import GEMMA, GEMMA_3, GEMMA_4, QWEN_3_5, SIZES, TOWER, Family
from PIL import Image
from pyarrow import parquet
from reference import FIXTURES, IGNORED, MODELS, Options, random_adapter, train, train_flags, write_lines

LR, BATCH_SIZE, STEPS = 0.005, 3, 6
TRAINING = train_flags(LR, BATCH_SIZE, STEPS)
# Each record's images, by their widths and heights. Some have none, and some of a batch have the same.
WIDE, TALL, SQUARE, THIN = (50, 31), (23, 40), (16, 16), (61, 9)
SHOWN = [[WIDE], [WIDE], [TALL], [], [SQUARE, THIN], [SQUARE], [TALL], [THIN], [TALL, WIDE]]
WORDS = ["the cat", "sat on", "a mat", "the dog ran", "in the park", "12345", "hello there"]
Row = dict[str, Any]


def write_records(folder: Path) -> list[Row]:
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (width, height) in enumerate([WIDE, TALL, SQUARE, THIN]):
        pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{width}x{height}.png")
    rows = [
        {
            "images": [f"{width}x{height}.png" for width, height in sizes],
            "prompt": WORDS[index % 7] + "?",
            "completion": f"{WORDS[index * 3 % 7]} {WORDS[index * 5 % 7]}",
        }
        for index, sizes in enumerate(SHOWN * 2)
    ]
    write_lines(folder / "metadata.jsonl", rows)
    return rows


def encoded(processor: Any, row: Row, folder: Path, answered: bool = True, **options: Any) -> Any:
    """As transformers' processor makes it. The answer is supervised up to the token that ends it."""
    names = row.get("images", [row.get("file_name")])
    images = [Image.open(folder / name).convert("RGB") for name in names]
    asked = [
        {"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": row["prompt"]}]}
    ]

    def inputs(messages: list[Row], is_prompt: bool) -> Any:
        text = processor.apply_chat_template(messages, add_generation_prompt=is_prompt)
        return processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt", **options)

    prompt = inputs(asked, True)
    if not answered:
        return prompt
    whole = inputs([*asked, {"role": "assistant", "content": [{"type": "text", "text": row["completion"]}]}], False)
    ids, start = whole["input_ids"][0].tolist(), prompt["input_ids"].shape[1]
    end = 1 + max(at for at, token in enumerate(ids) if token in processor.tokenizer.added_tokens_decoder)
    whole["labels"] = torch.tensor([[token if start <= at < end else IGNORED for at, token in enumerate(ids)]])
    return whole


def loss(model: Any, records: Sequence[Any]) -> torch.Tensor:
    """The mean over all supervised tokens. Each record runs alone, so nothing is padded."""
    counts = [int((record["labels"] != IGNORED).sum()) for record in records]
    sums = [model(**record).loss * count for record, count in zip(records, counts, strict=True)]
    return torch.stack(sums).sum() / sum(counts)


def steps(model: Any, records: Sequence[Any]) -> list[float]:
    with torch.enable_grad():
        return train(model, (records[at : at + BATCH_SIZE] for at in range(0, len(records), BATCH_SIZE)), loss, LR)


def tokenizer_with(tokens: list[str], **named: Any) -> Any:
    """That of the tiny Llama. The `tokens` get the ids from 320 on."""
    tokenizer: Any = hf.PreTrainedTokenizerFast.from_pretrained(MODELS / "llama")
    tokenizer.add_tokens(tokens, special_tokens=True)
    kind: Any = hf.PreTrainedTokenizerFast
    return kind(tokenizer_object=tokenizer.backend_tokenizer, pad_token="<|im_end|>", **named)


def idefics3_processor() -> Any:
    places = [f"<row_{row}_col_{column}>" for row in [1, 2, 3] for column in [1, 2, 3]]
    tokens = ["<image>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", *places]
    # Like SmolVLM's first template, it takes a message's content only as a list of parts.
    template = (
        "<|im_start|>{% for turn in messages %}{{ turn.role }}:{{ '' if turn.content[0].type == 'image' else ' ' }}"
        "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
        "<end_of_utterance>\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 40}, max_image_size={"longest_edge": 16})
    tokenizer = tokenizer_with(tokens, bos_token="<|im_start|>", eos_token="<end_of_utterance>")
    processor: Any = hf.Idefics3Processor
    return processor(images, tokenizer, image_seq_len=4, chat_template=template)


def template_with(image: str) -> str:
    """A chat template that writes `image` for each, and takes a message's content as a string or as a list of parts."""
    return (
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% if turn.content is string %}{{ turn.content }}"
        "{% else %}{% for part in turn.content %}{{ '" + image + "' if part.type == 'image' else part.text }}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


def gemma3_processor() -> Any:
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = tokenizer_with(list(named.values()), eos_token="<|im_end|>", extra_special_tokens=named)
    images = hf.Gemma3ImageProcessor(size={"height": 24, "width": 24})
    processor: Any = hf.Gemma3Processor
    return processor(images, tokenizer, chat_template=template_with(named["boi_token"]), image_seq_length=9)


def gemma4_processor(family: str, tokens: int) -> Any:
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    named |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = tokenizer_with([*named.values(), "<|video|>"], eos_token="<|im_end|>", extra_special_tokens=named)
    audio, images, video, whole = (
        getattr(hf, family + part)
        for part in ["AudioFeatureExtractor", "ImageProcessor", "VideoProcessor", "Processor"]
    )
    resizing = images(patch_size=2, pooling_kernel_size=2, max_soft_tokens=tokens)
    return whole(audio(), resizing, tokenizer, video(), chat_template=template_with(named["image_token"]))


def qwen3_5_processor() -> Any:
    tokens = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 400, "longest_edge": 1200}, patch_size=3)
    template = template_with("<|vision_start|><|image_pad|><|vision_end|>")
    processor: Any = hf.Qwen3VLProcessor
    return processor(images, tokenizer_with(tokens, eos_token="<|im_end|>"), hf.Qwen3VLVideoProcessor(), template)


@dataclass
class Seeing:
    family: Family
    processor: Callable[[], Any]
    # Further settings of the whole's config.
    settings: Options
    # What `--target` takes for its tower, and for its connector unless that has no layers.
    tower: str
    connector: str | None
    # Each `--image-size` to try, with the arguments that tell the processor the same.
    sizes: dict[int, Options]

    def write(self, folder: Path) -> Any:
        """Returns the processor."""
        config = self.family.write(folder) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | self.settings, indent=2) + "\n")
        (folder / "generation_config.json").unlink()
        self.processor().save_pretrained(folder)
        auto: Any = hf.AutoProcessor
        return auto.from_pretrained(folder)

    def start(self, folder: Path, modules: Sequence[str]) -> Any:
        """With an adapter on the linear layers of the language model, and of these further `modules`."""
        base = self.family.base(folder)
        holders = {"text_model", "language_model", *modules}
        linear = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
        targets = [name for name in linear if holders & set(name.split("."))]
        return random_adapter(base, {"target_modules": targets, "task_type": "CAUSAL_LM"}, spread=0.05)


ROOMY: Options = {"vocab_size": SIZES["vocab_size"] + 16, "max_position_embeddings": 1024}
GEMMA_4_TOWER: Options = {
    **TOWER,
    "num_hidden_layers": 2,
    "head_dim": 8,
    "num_key_value_heads": 2,
    "patch_size": 2,
    "pooling_kernel_size": 2,
    "position_embedding_size": 128,
}
# The least budget of an image is 70 tokens, which must fit the window where they see each other.
GEMMA_4_LARGE: Options = {**GEMMA, **ROOMY, "sliding_window": 70, "global_head_dim": 8, "attention_k_eq_v": True}
SEEING = {
    "idefics3": Seeing(
        Family(
            "llama",
            {"vocab_size": SIZES["vocab_size"] + 16},
            ("idefics3", {**TOWER, "image_size": 16, "patch_size": 4}),
        ),
        idefics3_processor,
        {"image_token_id": 320},
        "vision_model",
        "connector",
        {edge: {"size": {"longest_edge": edge}} for edge in [16, 27]},
    ),
    "gemma3": Seeing(
        Family(
            "gemma3_text",
            {**GEMMA_3, **ROOMY, "sliding_window": 11},
            ("gemma3", {**TOWER, "intermediate_size": 24, "image_size": 24, "patch_size": 4, "vision_use_head": False}),
        ),
        gemma3_processor,
        {"image_token_index": 320, "mm_tokens_per_image": 9},
        "vision_tower",
        None,
        {24: {}},
    ),
    "gemma4": Seeing(
        Family(
            "gemma4_text",
            {**GEMMA_4, **ROOMY, "vocab_size_per_layer_input": ROOMY["vocab_size"]},
            ("gemma4", {**GEMMA_4_TOWER, "use_clipped_linears": True}),
        ),
        partial(gemma4_processor, "Gemma4", 140),
        {"image_token_id": 320},
        "vision_tower",
        "embed_vision",
        {16: {"max_soft_tokens": 70}, 70: {"max_soft_tokens": 280}},
    ),
    "gemma4-large": Seeing(
        Family(
            "gemma4_text",
            {**GEMMA_4_LARGE, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
            ("gemma4", {**GEMMA_4_TOWER, "standardize": True}),
        ),
        partial(gemma4_processor, "Gemma4", 70),
        {"image_token_id": 320},
        "vision_tower",
        "embed_vision",
        {},
    ),
    "gemma4-unified": Seeing(
        Family(
            "gemma4_unified_text",
            GEMMA_4_LARGE,
            (
                "gemma4_unified",
                {
                    "patch_size": 2,
                    "pooling_kernel_size": 2,
                    "mm_embed_dim": 16,
                    "output_proj_dims": 16,
                    "mm_posemb_size": 70,
                },
            ),
        ),
        partial(gemma4_processor, "Gemma4Unified", 70),
        {"image_token_id": 320},
        "patch_dense",
        "multimodal_embedder",
        {},
    ),
    "qwen3_5": Seeing(
        Family(
            "qwen3_5_text",
            {**QWEN_3_5, **ROOMY},
            (
                "qwen3_5",
                {
                    "depth": 2,
                    "hidden_size": 16,
                    "intermediate_size": 16,
                    "num_heads": 2,
                    "out_hidden_size": 32,
                    "num_position_embeddings": 64,
                    "patch_size": 3,
                },
            ),
        ),
        qwen3_5_processor,
        {"image_token_id": 320},
        "blocks",
        "merger",
        {edge: {"size": {"shortest_edge": min(400, edge**2), "longest_edge": edge**2}} for edge in [16, 60]},
    ),
}

if __name__ == "__main__":
    out, base, seeing = FIXTURES / "vision", MODELS / "idefics3", SEEING["idefics3"]
    torch.set_grad_enabled(False)
    shutil.rmtree(out, ignore_errors=True)
    processor, results = seeing.write(base), []
    records = [encoded(processor, row, out / "records") for row in write_records(out / "records")]
    rows = [json.loads(line) for line in (out / "records" / "metadata.jsonl").read_text().splitlines()]
    for row in rows:
        row["images"] = [{"bytes": (out / "records" / name).read_bytes(), "path": name} for name in row["images"]]
    parquet.write_table(pyarrow.Table.from_pylist(rows), out / "embedded.parquet")
    for name, modules in {"text": [], "connector": ["connector"], "tower": ["connector", "vision_model"]}.items():
        model = seeing.start(base, modules)
        # Otherwise PEFT records the absolute path of the base.
        model.peft_config["default"].base_model_name_or_path = "tests/fixtures/models/idefics3"
        model.save_pretrained(out / name)
        (out / name / "README.md").unlink()
        results.append({"adapter": name, "loss": loss(model, records).item(), "steps": steps(model, records)})
    write_lines(out / "expected.jsonl", results)
