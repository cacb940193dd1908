"""Writes the tiny random models of tests/fixtures/models with transformers.

Usage: python tests/python/make_models.py
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

MODELS = Path(__file__).parents[1] / "fixtures" / "models"
VOCAB = 320
CORPUS = [
    "the cat sat on the mat and the dog ran in the park",
    "a good film with a bad ending, but the music is good",
    "hello there, what is the answer? the answer is yes, or no",
    "system user assistant one two three red green blue",
] * 4
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def byte_level(special: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def word_piece() -> Tokenizer:
    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    words = sorted({word for line in CORPUS for word in line.replace(",", "").replace("?", "").split()} - {"a"})
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters), *words]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(pieces[:5])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def save_tokenizer(name: str, tokenizer: Tokenizer, **config: str) -> None:
    tokenizer.save(str(MODELS / name / "tokenizer.json"), pretty=False)
    write_json(MODELS / name / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **config})


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def save(name: str, kind: Any, config: Any, dtype: torch.dtype, **options: Any) -> None:
    """Weights far from transformers' start, so that biases, norms and positions all show in the output."""
    torch.manual_seed(sum(name.encode()))
    model = kind(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_gain = parameter.dim() == 1 and key.endswith("weight")
            parameter.normal_(mean=float(is_gain), std=0.15)
    shutil.rmtree(MODELS / name, ignore_errors=True)
    model.to(dtype).save_pretrained(MODELS / name, **options)


def as_version_4(name: str) -> None:
    """Rewrites a config in the spelling of transformers 4."""
    path = MODELS / name / "config.json"
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["torch_dtype"] = config.pop("dtype")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config.pop("layer_types", None)
    write_json(path, config)


def write_decoders() -> None:
    sizes: dict[str, Any] = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    llama3 = {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }
    linear = {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0}
    window: dict[str, Any] = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    save("llama", hf.LlamaForCausalLM, hf.LlamaConfig(**sizes, tie_word_embeddings=True), torch.float32)
    config = hf.LlamaConfig(**sizes, head_dim=16, rope_parameters=llama3, attention_bias=True, mlp_bias=True)
    save("llama3", hf.LlamaForCausalLM, config, torch.bfloat16, max_shard_size="40KB")
    as_version_4("llama3")
    save("mistral", hf.MistralForCausalLM, hf.MistralConfig(**sizes, sliding_window=4), torch.float16)
    qwen2 = hf.Qwen2Config(**sizes, **window, rope_parameters=linear, tie_word_embeddings=True)
    save("qwen2", hf.Qwen2ForCausalLM, qwen2, torch.bfloat16)
    as_version_4("qwen2")
    save("qwen3", hf.Qwen3ForCausalLM, hf.Qwen3Config(**sizes, head_dim=16, tie_word_embeddings=True), torch.bfloat16)
    gpt2 = hf.GPT2Config(
        vocab_size=VOCAB, n_embd=32, n_layer=2, n_head=4, n_inner=64, n_positions=128, bos_token_id=0, eos_token_id=0
    )
    save("gpt2", hf.GPT2LMHeadModel, gpt2, torch.float16)
    # The original GPT-2 files have no prefix.
    weights = MODELS / "gpt2" / "model.safetensors"
    bare = {key.removeprefix("transformer."): tensor for key, tensor in load_file(weights).items()}
    save_file(bare, weights, {"format": "pt"})

    tokenizer = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    chat = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    for name in ["llama", "qwen3"]:
        save_tokenizer(name, tokenizer, **chat, chat_template=CHAT_TEMPLATE)
    save_tokenizer("gpt2", tokenizer, bos_token="<|endoftext|>", eos_token="<|endoftext|>")


def write_encoders() -> None:
    sizes: dict[str, Any] = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    save("bert", hf.BertModel, hf.BertConfig(**sizes, vocab_size=VOCAB, max_position_embeddings=64), torch.float16)
    save_tokenizer("bert", word_piece(), cls_token="[CLS]", sep_token="[SEP]", pad_token="[PAD]", unk_token="[UNK]")

    labels = {0: "negative", 1: "neutral", 2: "positive"}
    roberta = hf.RobertaConfig(
        **sizes, vocab_size=VOCAB, max_position_embeddings=66, type_vocab_size=1, id2label=labels
    )
    save("roberta", hf.RobertaForSequenceClassification, roberta, torch.bfloat16)
    tokenizer = byte_level(["<s>", "<pad>", "</s>"])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    save_tokenizer("roberta", tokenizer, bos_token="<s>", eos_token="</s>", pad_token="<pad>")

    vit = hf.ViTConfig(**sizes, image_size=16, patch_size=4, id2label={0: "blue", 1: "green", 2: "red"})
    save("vit", hf.ViTForImageClassification, vit, torch.float32)
    hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(MODELS / "vit")


def write_convnet() -> None:
    """Weights for examples/examples/own_architecture.rs, with no head."""
    folder = MODELS / "convnet"
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    stages = torch.nn.ModuleList(torch.nn.Conv2d(inputs, outputs, 3) for inputs, outputs in [(3, 8), (8, 16)])
    save_file(dict(torch.nn.ModuleDict({"stages": stages}).state_dict()), folder / "model.safetensors")
    write_json(folder / "config.json", {"model_type": "convnet", "channels": [3, 8, 16]})
    hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)


def write_pickles() -> None:
    """The same few tensors in each layout that torch.save has had."""
    folder = MODELS / "pickles"
    folder.mkdir(exist_ok=True)
    counted = torch.arange(24, dtype=torch.float32)
    tensors = {
        "plain": counted.reshape(4, 6).clone(),
        "view": counted[6:12].reshape(2, 3),
        "permuted": counted.reshape(2, 3, 4).permute(2, 0, 1),
        "half": torch.nn.Parameter(counted[:3].to(torch.bfloat16)),
    }
    torch.save(tensors, folder / "zip.bin")
    torch.save(tensors, folder / "legacy.bin", _use_new_zipfile_serialization=False)
    wrapped = {f"module._orig_mod.{key}": tensor for key, tensor in tensors.items()}
    torch.save({"epoch": 3, "loss": 0.5, "state_dict": wrapped}, folder / "nested.pth", pickle_protocol=4)
    vit = hf.ViTForImageClassification.from_pretrained(MODELS / "vit", dtype=torch.bfloat16)
    torch.save({"state_dict": torch.nn.DataParallel(vit).state_dict()}, folder / "vit.pth")


if __name__ == "__main__":
    write_decoders()
    write_encoders()
    write_convnet()
    write_pickles()
