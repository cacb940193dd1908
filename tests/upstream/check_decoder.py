"""Follows "A decoder from candle-transformers" in `docs/architectures.md`, and trains and serves the result.

Usage: python tests/upstream/check_decoder.py PATH_TO_LORA
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from scratch import PROGRAMS, ROOT, build, upstream_source

ANSWERS = {"the cat": " sat down", "a dog and a bird": " ran far away"}


def follow_manual(lora: Path) -> Path:
    """Runs the section's edits and adds its code, as they are written there."""
    section = (ROOT / "docs" / "architectures.md").read_text().split("## A decoder from candle-transformers")[1]
    edits, code = (re.findall(f"```{kind}\n(.*?)```", section, re.S)[0] for kind in ["sh", "rust,ignore"])
    source = PROGRAMS["stablelm"].parent
    shutil.rmtree(source, ignore_errors=True)
    source.mkdir(parents=True)
    shutil.copy(upstream_source() / "src" / "models" / "stable_lm.rs", source)
    script = f'lora() {{ "$LORA" "$@"; }}\n{edits.replace("src/", "")}'
    subprocess.run(["env", f"LORA={lora}", "bash", "-ec", script], cwd=source, check=True)
    with (source / "stable_lm.rs").open("a") as file:
        file.write(code)
    main = "#![allow(warnings)]\nmod stable_lm;\nfn main() -> std::process::ExitCode { lora_core::cli::main() }\n"
    (source / "main.rs").write_text(main)
    return build("stablelm")


def served(program: Path, adapter: Path) -> dict[str, str]:
    with subprocess.Popen([program, "serve", "--adapter", adapter, "--port", "0", "--json"], stdout=-1) as server:
        try:
            assert server.stdout
            url = json.loads(server.stdout.readline())["url"] + "/completions"
            body = json.dumps({"model": adapter.name, "prompt": list(ANSWERS), "temperature": 0}).encode()
            with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as it:
                return dict(zip(ANSWERS, [choice["text"] for choice in json.load(it)["choices"]], strict=True))
        finally:
            server.kill()


def main() -> None:
    program = follow_manual(Path(sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory() as folder:
        base, data, out = (Path(folder) / name for name in ["base", "data.jsonl", "adapter"])
        tokenizer: Any = hf.AutoTokenizer.from_pretrained(ROOT / "tests" / "fixtures" / "models" / "gpt2")
        sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": tokenizer.eos_token_id}
        torch.manual_seed(0)
        model: Any = hf.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            hf.StableLmConfig(vocab_size=len(tokenizer), use_qkv_bias=True, initializer_range=0.2, **sizes)
        )
        model.save_pretrained(base)
        tokenizer.save_pretrained(base)
        # As the hub's StableLMs have them.
        config = model.config.to_dict() | {"rope_theta": 10000, "partial_rotary_factor": 0.25}
        (base / "config.json").write_text(json.dumps(config))
        data.write_text("".join(json.dumps({"prompt": key, "completion": it}) + "\n" for key, it in ANSWERS.items()))

        flags: list[str | Path] = ["--steps", "60", "--lr", "0.01", "--checkpointing", "--separator", ""]
        subprocess.run([program, "train", "--model", base, "--data", data, "--out", out, *flags], check=True)
        assert served(program, out) == ANSWERS
        tuned, ids = (
            peft.PeftModel.from_pretrained(model, out).eval(),
            tokenizer("the cat ran", return_tensors="pt").input_ids,
        )
        data.write_text(json.dumps({"input_ids": ids[0].tolist(), "labels": ids[0].tolist()}))
        ours = json.loads(subprocess.check_output([program, "eval", "--adapter", out, "--data", data, "--json"]))[
            "loss"
        ]
        gap = abs(ours - tuned(ids, labels=ids).loss.item())
        assert gap < 1e-4, gap
        print(f"StableLM trains and is served, and its loss is PEFT's within {gap:.0e}")


if __name__ == "__main__":
    main()
