"""Converts a scratch copy of candle-transformers with `lora annotate`, and checks fourteen of its models against PEFT.

Usage: python tests/upstream/check_models.py PATH_TO_LORA [--clips FOLDER]

With `--clips`, a folder of WAV files and a `metadata.jsonl` with `file_name` and `text`, it also trains upstream's
Whisper from `openai/whisper-tiny`. The copy and its build stay in `target/upstream`.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from scipy.io import wavfile
from scipy.signal import resample_poly
from scratch import SCRATCH, fresh_copy, pattern, run_program

LEAST_CONVERTED = 0.88
CLIPS = 6

TEXT: dict[str, Any] = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = TEXT | {"num_key_value_heads": 1, "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "head_dim": 8}
WHISPER: dict[str, Any] = {
    **{key: TEXT[key] for key in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")},
    **{f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
    "num_mel_bins": 4,
    "d_model": 16,
    "max_source_positions": 6,
    "max_target_positions": 16,
    "decoder_start_token_id": 1,
    "init_std": 0.2,
}
T5: dict[str, Any] = {"vocab_size": 48, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
GEMMA: dict[str, Any] = {"query_pre_attn_scalar": 8, "sliding_window": 4, "sliding_window_pattern": 2}
MODERN: dict[str, Any] = {"global_attn_every_n_layers": 2, "local_attention": 4, "layer_norm_eps": 1e-5}
SMALL_IMAGE: dict[str, Any] = {"image_size": 8, "patch_size": 4}
SEGFORMER: dict[str, Any] = {
    **{key: [1, 1] for key in ("depths", "num_attention_heads")},
    **{key: [2, 2] for key in ("strides", "mlp_ratios")},
    "num_encoder_blocks": 2,
    "sr_ratios": [2, 1],
    "patch_sizes": [3, 3],
    "hidden_sizes": [8, 16],
    "decoder_hidden_size": 16,
    "layer_norm_eps": 1e-5,
    "initializer_range": 0.2,
}
MARIAN = {key: value for key, value in WHISPER.items() if "mel" not in key and "positions" not in key} | {
    "max_position_embeddings": 16,
    "forced_eos_token_id": 2,
}

# For each family: its class, its settings, and those that candle's config asks for besides.
FAMILIES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "whisper": ("WhisperForConditionalGeneration", WHISPER, {"suppress_tokens": []}),
    "t5": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}, {"tie_word_embeddings": True}),
    "gemma3": ("Gemma3ForCausalLM", DECODER | GEMMA, {"rope_local_base_freq": 10000.0}),
    "phi3": ("Phi3ForCausalLM", DECODER, {}),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": True}, {}),
    "bert": ("BertForMaskedLM", TEXT | {"tie_word_embeddings": False}, {}),
    "modernbert": (
        "ModernBertForMaskedLM",
        TEXT | MODERN,
        {"global_rope_theta": 160000.0, "local_rope_theta": 10000.0},
    ),
    "clip": (
        "CLIPModel",
        {"text_config": TEXT, "vision_config": TEXT | SMALL_IMAGE, "projection_dim": 8},
        {},
    ),
    "siglip": ("SiglipModel", {"text_config": TEXT, "vision_config": TEXT | SMALL_IMAGE}, {}),
    "segformer": ("SegformerForImageClassification", SEGFORMER, {}),
    "vit": ("ViTForImageClassification", TEXT | SMALL_IMAGE, {}),
    "marian": ("MarianMTModel", MARIAN, {}),
    "stablelm": ("StableLmForCausalLM", DECODER, {"partial_rotary_factor": 0.25}),
}
IDS = torch.tensor([[1, 7, 30, 4, 19, 47], [1, 9, 9, 41, 3, 47]])
# The outputs that the harness saves, for the families whose numbers upstream has as transformers does.
OUTPUTS: dict[str, Callable[[Any], torch.Tensor]] = {
    "siglip": lambda model: model(input_ids=IDS, pixel_values=pattern(2, 3, 8, 8)).logits_per_text,
    "segformer": lambda model: model(pattern(1, 3, 16, 16)).logits,
    "vit": lambda model: model(pattern(2, 3, 8, 8)).logits,
    "marian": lambda model: model(input_ids=IDS, decoder_input_ids=IDS).logits,
    "stablelm": lambda model: model(IDS).logits[:, -1:],
}


def annotate(lora: Path) -> bool:
    """Makes the annotated copy, and says if enough of its model files were converted."""
    copy = fresh_copy()

    def run() -> Any:
        return json.loads(subprocess.run([lora, "annotate", "src", "--json"], cwd=copy, capture_output=True).stdout)

    first, second = run(), run()
    models = [text for path in (copy / "src/models").rglob("*.rs") if "VarBuilder" in (text := path.read_text())]
    converted = sum("derive(LoraModel)" in text for text in models)
    print(f"{converted} of {len(models)} model files converted, with {len(first['notes'])} notes")
    return converted >= LEAST_CONVERTED * len(models) and not second["changed"]


def loaded(base: torch.nn.Module, adapter: Path) -> peft.PeftModel:
    """`base` with the adapter. Fails unless PEFT holds just the file's tensors."""
    model = peft.PeftModel.from_pretrained(base, adapter)
    ours, pefts = load_file(adapter / "adapter_model.safetensors"), peft.get_peft_model_state_dict(model)
    if ours.keys() != pefts.keys() or not all(torch.equal(ours[key], pefts[key]) for key in ours):
        sys.exit(f"{adapter}: PEFT differs in {sorted(ours.keys() ^ pefts.keys())}")
    print(f"  PEFT loads all {len(ours)} keys")
    return model.eval()


def check_tiny(name: str) -> None:
    class_name, settings, for_candle = FAMILIES[name]
    torch.manual_seed(0)
    model_class, folder = getattr(hf, class_name), SCRATCH / "models" / name
    model = model_class(model_class.config_class(**settings))
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: value.clone() for key, value in model.state_dict().items()}, folder / "model.safetensors")
    if name in ["segformer", "vit"]:
        # This writes the names that the hub's checkpoints have.
        model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | settings | for_candle))
    run_program("harness", name, folder)
    with torch.no_grad():
        ours, output = load_file(folder / "outputs.safetensors"), OUTPUTS.get(name)
        base = output(model.eval()) if output else None
        adapted = loaded(model, folder / "adapter")
        if output and base is not None:
            pairs = [(base, ours["base"]), (output(adapted), ours["adapted"]), (ours["base"], ours["adapted"])]
            without, with_it, effect = (float((left - right).abs().max()) for left, right in pairs)
            print(f"  outputs differ by {without:.0e}, and {with_it:.0e} with an adapter that adds {effect:.0e}")
            if with_it > 1e-4 or effect < 1e-2:
                sys.exit(f"{name}: PEFT's output differs")


def check_whisper(clips: Path) -> bool:
    """Trains the real Whisper in Rust, and says if PEFT gives the same logits."""
    name, folder = "openai/whisper-tiny", SCRATCH / "models" / "whisper-tiny"
    processor, model = (
        hf.WhisperProcessor.from_pretrained(name),
        hf.WhisperForConditionalGeneration.from_pretrained(name),
    )
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    records = [json.loads(line) for line in (clips / "metadata.jsonl").read_text().splitlines()]
    inputs: dict[str, torch.Tensor] = {}
    for index, record in enumerate(records[:: max(len(records) // CLIPS, 1)][:CLIPS]):
        rate, samples = wavfile.read(clips / record["file_name"])
        audio = resample_poly(samples / 32768, 16000, rate)
        inputs[f"features.{index}"] = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
        inputs[f"ids.{index}"] = torch.tensor([processor.tokenizer(" " + record["text"]).input_ids])
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"suppress_tokens": []}))
    save_file({key: value.contiguous() for key, value in inputs.items()}, folder / "clips.safetensors")
    run_program("harness", "train-whisper", folder)
    ours = load_file(folder / "logits.safetensors")

    def difference(model: Callable[..., Any], key: str) -> float:
        with torch.no_grad():
            logits = model(input_features=inputs["features.0"], decoder_input_ids=inputs["ids.0"][:, :-1]).logits
        return float((logits - ours[key]).abs().max())

    plain = difference(model, "base"), difference(loaded(model, folder / "adapter"), "trained")
    print(f"  logits differ by {plain[0]:.4f} without the adapter and {plain[1]:.4f} with it")
    # Upstream's Whisper approximates GELU with tanh, and computes the positions that the checkpoint stores rounded.
    model = hf.WhisperForConditionalGeneration.from_pretrained(name, activation_function="gelu_pytorch_tanh")
    positions = model.model.encoder.embed_positions.weight
    positions.data = hf.models.whisper.modeling_whisper.sinusoids(*positions.shape)
    with mock.patch("torch.nn.functional.gelu", partial(torch.nn.functional.gelu, approximate="tanh")):
        alike = difference(model, "base"), difference(loaded(model, folder / "adapter"), "trained")
    print(f"  with upstream's GELU and positions, by {alike[0]:.4f} and {alike[1]:.4f}")
    print(f"  the adapter moves them by {float((ours['trained'] - ours['base']).abs().max()):.1f}")
    return alike[1] < 2e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lora", type=Path)
    parser.add_argument("--clips", type=Path)
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if not annotate(arguments.lora.resolve()):
        sys.exit("too few files were converted, or a second run changed some")
    for name in FAMILIES:
        check_tiny(name)
    run_program("harness", "unet", SCRATCH / "models" / "unet")
    if arguments.clips and not check_whisper(arguments.clips):
        sys.exit("PEFT's logits differ")


if __name__ == "__main__":
    main()
