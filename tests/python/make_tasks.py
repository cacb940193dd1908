"""Writes tests/fixtures/tasks, and the tiny models that only its tasks need, with transformers and PEFT.

Usage: python tests/python/make_tasks.py
"""

import json
import shutil
import string
from typing import Any

import soundfile
import soxr
import torch
import transformers as hf
from make_models import CORPUS, VOCAB, byte_level, save, save_tokenizer, word_piece, write_json
from peers import TextToText
from PIL import Image
from reference import MODELS, write_lines
from safetensors.torch import load_file, save_file
from task_cases import FIXED, TASKS
from tokenizers import processors

TEXTS = [
    "the film is good",
    "a bad ending, no music",
    "hello there",
    "the cat sat on the mat and the dog ran in the park",
    "yes",
    "what is the answer? red, green or blue",
]
LONG = " ".join(CORPUS[:4] * 3)
SIZES: dict[str, Any] = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_data() -> None:
    others = TEXTS[2:] + TEXTS[:2]
    pairs = [{"text": text, "text_pair": other} for text, other in zip(TEXTS, others, strict=True)]

    def labelled(name: str, records: list[dict[str, str]], field: str, labels: list[Any]) -> None:
        write_lines(TASKS / name, [{**it, field: label} for it, label in zip(records, labels, strict=True)])

    labelled("pairs.jsonl", pairs, "label", ["same", "other", "maybe", "same", "other", "same"])
    labelled("numbers.jsonl", pairs, "label", [0.5, -1.25, 2, 0.5, 1, 0.1])
    several = [["art"], ["art", "sound"], [], ["pets", "sound", "art"], ["sound"], ["pets"]]
    labelled("labels.jsonl", [{"text": text} for text in TEXTS], "labels", several)
    tags = ["B-pet", "I-pet", "O", "B-place", "O", "I-place", "B-pet"]
    rows = [
        [f"{word}\t{tags[(start + at) % 7]}\n" for at, word in enumerate(text.split())]
        for start, text in enumerate(TEXTS)
    ]
    (TASKS / "tags.conll").write_text("\n".join(map("".join, rows)))
    matches = [{"anchor": text, "positive": f"{other} one"} for text, other in zip(TEXTS, others, strict=True)]
    labelled("triplets.jsonl", matches, "negative", [LONG, *(f"two {text}" for text in TEXTS[1:])])
    write_lines(
        TASKS / "repeats.jsonl", [{"anchor": TEXTS[at % 5], "positive": others[at // 2]} for at in [0, 1, 2, 4, 5, 0]]
    )
    rewritings = zip([LONG, *TEXTS[1:]], [*others[:5], LONG], strict=True)
    write_lines(TASKS / "rewritings.jsonl", [{"prompt": prompt, "completion": text} for prompt, text in rewritings])

    generator = torch.Generator().manual_seed(0)
    for index, label in enumerate("aabbcc"):
        (TASKS / "images" / label).mkdir(parents=True, exist_ok=True)
        pixels = torch.randint(256, (20 + index, 27 - index, 3), generator=generator, dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(TASKS / "images" / label / f"{index}.png")


def write_clips() -> None:
    """Rising tones, and the first of them again in other formats."""
    for folder in ["clips", "formats"]:
        (TASKS / folder).mkdir()
    for index, samples in reversed(list(enumerate([2400, 900, 16_000]))):
        time = torch.arange(samples) / 16_000
        sound = (
            0.4 * torch.sin(2 * torch.pi * (300 * (index + 1) + 2000 * time) * time) * torch.hann_window(samples)
        ).numpy()
        soundfile.write(TASKS / "clips" / f"{index}.flac", sound, 16_000)
    write_lines(
        TASKS / "clips" / "metadata.jsonl", [{"file_name": f"{at % 3}.flac", "text": TEXTS[at % 3]} for at in range(6)]
    )
    soundfile.write(TASKS / "formats" / "float.wav", sound, 16_000, "FLOAT")
    soundfile.write(TASKS / "formats" / "lossy.mp3", sound, 16_000)
    soundfile.write(TASKS / "formats" / "slow.wav", soxr.resample(sound, 16_000, 8000), 8000)
    fast = torch.tensor(soxr.resample(sound, 16_000, 44_100))
    soundfile.write(
        TASKS / "formats" / "stereo.flac", torch.stack([1.5 * fast, 0.5 * fast], 1).numpy(), 44_100, "PCM_24"
    )


def unigram(special: list[str]) -> list[tuple[str, float]]:
    words = sorted({word.strip(",?") for line in CORPUS for word in line.split()})
    pieces = ["▁", *string.ascii_lowercase, ",", "?", *(f"▁{word}" for word in words[::2])]
    return [*((token, 0.0) for token in special), *((piece, -3 - index / 100) for index, piece in enumerate(pieces))]


def write_recipe(name: str, pooling: dict[str, Any], prompts: dict[str, str], normalises: bool) -> None:
    """The files of sentence-transformers, as most checkpoints on the hub have them."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", **({"Normalize": "2_Normalize"} if normalises else {})}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(paths.items())
    ]
    write_json(MODELS / name / "modules.json", modules)
    (MODELS / name / "1_Pooling").mkdir()
    write_json(MODELS / name / "1_Pooling" / "config.json", {"word_embedding_dimension": 16, **pooling})
    write_json(MODELS / name / "sentence_bert_config.json", {"max_seq_length": 150, "do_lower_case": False})
    write_json(MODELS / name / "config_sentence_transformers.json", {"prompts": prompts})


def write_encoders() -> None:
    sizes: dict[str, Any] = {**SIZES, "intermediate_size": 32, "vocab_size": VOCAB, "max_position_embeddings": 162}
    pieces = word_piece().get_vocab()
    distilbert = hf.DistilBertConfig(
        vocab_size=VOCAB, dim=16, hidden_dim=32, n_layers=2, n_heads=2, max_position_embeddings=160
    )
    save("distilbert", hf.DistilBertForMaskedLM, distilbert, torch.float16)
    hf.DistilBertTokenizer(vocab=pieces).save_pretrained(MODELS / "distilbert")

    save("xlm-roberta", hf.XLMRobertaModel, hf.XLMRobertaConfig(**sizes, type_vocab_size=1), torch.float16)
    hf.XLMRobertaTokenizer(vocab=unigram(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])).save_pretrained(
        MODELS / "xlm-roberta"
    )

    save("mpnet", hf.MPNetModel, hf.MPNetConfig(**sizes), torch.float16)
    special = {"<s>": 0, "<pad>": 1, "</s>": 2, "[UNK]": 3, "<mask>": 4}
    hf.MPNetTokenizer(vocab=special | {piece: at for piece, at in pieces.items() if at > 4}).save_pretrained(
        MODELS / "mpnet"
    )
    pooling = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "include_prompt": False}
    write_recipe("mpnet", pooling, {"query": "user: ", "document": "the answer is: "}, normalises=True)

    ids: dict[str, Any] = {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "cls_token_id": 1,
        "eos_token_id": 2,
        "sep_token_id": 2,
    }
    own: dict[str, Any] = {"num_hidden_layers": 4, "local_attention": 6, "classifier_pooling": "mean"}
    modernbert = hf.ModernBertConfig(**sizes | own, **ids)
    save("modernbert", hf.ModernBertForMaskedLM, modernbert, torch.float16)
    tokenizer = byte_level(["[PAD]", "[CLS]", "[SEP]"])
    frames = {"single": "[CLS] $A [SEP]", "pair": "[CLS] $A [SEP] $B [SEP]"}
    tokenizer.post_processor = processors.TemplateProcessing(**frames, special_tokens=[("[CLS]", 1), ("[SEP]", 2)])
    save_tokenizer("modernbert", tokenizer, cls_token="[CLS]", sep_token="[SEP]", pad_token="[PAD]")
    write_recipe(
        "modernbert",
        {"pooling_mode": ["max", "weightedmean", "lasttoken", "mean_sqrt_len_tokens"]},
        {},
        normalises=False,
    )


def write_encoder_decoders() -> None:
    sizes: dict[str, Any] = {
        "vocab_size": 64,
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 32,
        "num_layers": 2,
        "num_heads": 3,
        "decoder_start_token_id": 0,
    }
    flan: dict[str, Any] = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}
    for name, options in [("t5", {}), ("flan-t5", flan)]:
        save(name, hf.T5ForConditionalGeneration, hf.T5Config(**sizes, **options), torch.float32)
        hf.T5Tokenizer(vocab=unigram(["<pad>", "</s>", "<unk>"]), extra_ids=0).save_pretrained(MODELS / name)
    weights = MODELS / "flan-t5" / "model.safetensors"
    save_file({**load_file(weights), "lm_head.weight": 0.3 * torch.randn(64, 16)}, weights, {"format": "pt"})

    special = [f"<|{name}|>" for name in "endoftext startoftranscript en de translate transcribe notimestamps".split()]
    ids: dict[str, Any] = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    sizes = {
        f"{side}_{key}": size
        for side in ["encoder", "decoder"]
        for key, size in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 32)]
    }
    sizes |= {
        "vocab_size": VOCAB,
        "d_model": 16,
        "num_mel_bins": 20,
        "max_source_positions": 50,
        "max_target_positions": 40,
    }
    save(
        "whisper",
        hf.WhisperForConditionalGeneration,
        hf.WhisperConfig(**sizes, **ids, begin_suppress_tokens=None, dropout=0.1),
        torch.float16,
    )
    save_tokenizer("whisper", byte_level(special), eos_token=special[0])
    hf.WhisperFeatureExtractor(feature_size=20, chunk_length=1).save_pretrained(MODELS / "whisper")  # type: ignore[no-untyped-call]
    generation = {
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": 2, "<|de|>": 3},
        "task_to_id": {"translate": 4, "transcribe": 5},
    }
    # transformers takes every token past this one for a time.
    suppressed = {"no_timestamps_token_id": 6, "suppress_tokens": list(range(1, 260)), "begin_suppress_tokens": [0]}
    write_json(MODELS / "whisper" / "generation_config.json", {**ids, **generation, **suppressed, "max_length": 40})


def write_vision() -> None:
    resnet = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[2, 1], layer_type="bottleneck")
    save("resnet", hf.ResNetModel, resnet, torch.float32)
    weights = MODELS / "resnet" / "model.safetensors"
    tensors = load_file(weights)
    for name in (name for name in tensors if "running" in name):
        tensors[name] += 0.3 * torch.rand_like(tensors[name])
    save_file(tensors, weights, {"format": "pt"})
    hf.ConvNextImageProcessor(size={"shortest_edge": 18}).save_pretrained(MODELS / "resnet")
    save("dinov2", hf.Dinov2Model, hf.Dinov2Config(**SIZES, image_size=20, patch_size=4), torch.float16)
    hf.BitImageProcessor(size={"shortest_edge": 18}, crop_size={"height": 12, "width": 16}).save_pretrained(
        MODELS / "dinov2"
    )


def write_expectations() -> None:
    """For each case PEFT's adapter, its loss and metrics on all records, its answers, and the losses of six steps."""
    lines = []
    for case in FIXED:
        peer = case.peer()
        model, folder = case.start(peer), TASKS / "adapters" / case.name
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink()
        config = json.loads((folder / "adapter_config.json").read_text())
        write_json(folder / "adapter_config.json", {**config, "base_model_name_or_path": None})
        with torch.no_grad():
            scores = {"loss": peer.loss(model, case.records()).item(), **peer.metrics(model, case.records())}
            answers = {"answers": peer.answers(model, case.records(), 8)} if isinstance(peer, TextToText) else {}
        flags = " ".join(map(str, [*case.flags, *case.class_names(peer)]))
        given = {"name": case.name, "model": case.model, "data": case.data, "flags": flags}
        lines.append({**given, "scores": scores, **answers, "steps": case.steps(peer, model)})
    write_lines(TASKS / "expected.jsonl", lines)


if __name__ == "__main__":
    shutil.rmtree(TASKS, ignore_errors=True)
    TASKS.mkdir()
    for write in [write_data, write_clips, write_encoders, write_encoder_decoders, write_vision, write_expectations]:
        write()
