"""A crate in `target/upstream` that builds the programs of this folder against candle-transformers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SCRATCH = ROOT / "target" / "upstream"
VERSION = "0.11.1"
PROGRAMS = {
    "harness": HERE / "harness.rs",
    "diffusion": HERE / "diffusion.rs",
    "stable_diffusion": ROOT / "examples" / "examples" / "stable_diffusion.rs",
    "stablelm": SCRATCH / "stablelm" / "main.rs",
}
ANNOTATED = 'annotated = { path = "annotated", optional = true }'

MANIFEST = f"""
[package]
name = "harness"
edition = "2024"

[dependencies]
candle-transformers = "={VERSION}"
{ANNOTATED}
lora-core = {{ path = {json.dumps(str(ROOT / "lora-core"))}, features = ["cli"] }}
candle-core = "{VERSION}"
candle-nn = "{VERSION}"
image = {{ version = "0.25", default-features = false }}
serde = "1"
serde_json = "1"
tokenizers = {{ version = "0.23", default-features = false }}
tracing = {{ version = "0.1", default-features = false }}

[workspace]
"""


def write_manifest() -> None:
    """With the project's own profiles, and the annotated copy once there is one."""
    programs = "".join(f'[[bin]]\nname = "{name}"\npath = {json.dumps(str(path))}\n' for name, path in PROGRAMS.items())
    own = (ROOT / "Cargo.toml").read_text()
    profiles = own[own.index("[profile.dev]") : own.index("[profile.release")]
    manifest = MANIFEST if (SCRATCH / "annotated").exists() else MANIFEST.replace(ANNOTATED, "")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    (SCRATCH / "Cargo.toml").write_text(manifest + programs + profiles)
    if not (SCRATCH / "Cargo.lock").exists():
        shutil.copy(ROOT / "Cargo.lock", SCRATCH)


def upstream_source() -> Path:
    write_manifest()
    metadata = subprocess.run(["cargo", "metadata", "--format-version=1"], cwd=SCRATCH, check=True, stdout=-1)
    (package,) = (it for it in json.loads(metadata.stdout)["packages"] if it["name"] == "candle-transformers")
    return Path(package["manifest_path"]).parent


def fresh_copy() -> Path:
    """candle-transformers as the crate `annotated`, which depends on lora-core."""
    copy = SCRATCH / "annotated"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(upstream_source(), copy)
    manifest = (copy / "Cargo.toml").read_text().replace('name = "candle-transformers"', 'name = "annotated"')
    dependency = f"\n[dependencies.lora-core]\npath = {json.dumps(str(ROOT / 'lora-core'))}\n"
    (copy / "Cargo.toml").write_text(manifest.replace('name = "candle_transformers"', "") + dependency)
    return copy


def build(program: str) -> Path:
    write_manifest()
    features = ["--features", "annotated"] if program == "harness" else []
    subprocess.run(["cargo", "build", "--quiet", "--bin", program, *features], cwd=SCRATCH, check=True)
    return SCRATCH / os.environ.get("CARGO_TARGET_DIR", "target") / "debug" / program


def run_program(program: str, *arguments: str | Path) -> None:
    subprocess.run([build(program), *arguments], check=True)


def pattern(*dims: int) -> torch.Tensor:
    """The harness's input of that shape."""
    return (torch.arange(torch.Size(dims).numel()) * 12.9898 + 0.7).sin().reshape(dims)
