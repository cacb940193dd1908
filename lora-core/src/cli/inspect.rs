//! `lora inspect`. It reads configs and the names and shapes of tensors, never the weights.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Value, json};

use super::output::Output;
use crate::adapter::{self, SavedAdapter};
use crate::checkpoint::{self, Checkpoint, Purpose, Source};
use crate::error::Result;
use crate::registry::ArchRegistry;
use crate::terminal::{size, with_commas};
use crate::train::memory;

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  lora inspect HuggingFaceTB/SmolLM2-135M-Instruct
  lora inspect my-adapter --json")]
pub(super) struct Flags {
    /// A checkpoint or an adapter: a hub id, a folder or a weights file
    #[arg(value_name = "PATH_OR_ID")]
    location: PathBuf,
}

pub(super) fn run(flags: &Flags, output: &Output) -> Result<()> {
    let (lines, json) = match adapter::is_adapter(&Source::open(&flags.location)?)? {
        true => describe_adapter(&flags.location)?,
        false => describe_checkpoint(&flags.location)?,
    };
    output.result(lines.join("\n"), json)
}

fn describe_checkpoint(location: &Path) -> Result<(Vec<String>, Value)> {
    let checkpoint = Checkpoint::without_tensors(location)?;
    let registry = ArchRegistry::linked()?;
    registry.check_config(&checkpoint)?;
    let checkpoint = checkpoint.with_tensors(Purpose::Describing)?;
    let found = registry.describe(&checkpoint)?;
    let bytes = memory::bytes_to_load(&checkpoint, None);
    let mut lines = vec![
        fact("Checkpoint", checkpoint.name()),
        fact("Architecture", &found.architecture),
        fact("Parameters", format!("{} ({})", with_commas(found.parameters), size(bytes))),
    ];
    if !found.unknown_settings.is_empty() {
        lines.push(fact("Unknown", found.unknown_settings.join(", ")));
        lines.push(fact("", "To run the model, put its config.json beside the weights."));
    }
    let rows = found.layers.iter().map(|layer| (layer.path.as_str(), format!("{} {:?}", layer.kind, layer.shape)));
    lines.extend(table("Adaptable layers", rows));
    let layers =
        found.layers.iter().map(|it| json!({ "name": it.path, "kind": it.kind.to_string(), "shape": it.shape }));
    let json = json!({
        "kind": "checkpoint",
        "architecture": found.architecture,
        "parameters": found.parameters,
        "bytes": bytes as u64,
        "unknown_settings": found.unknown_settings,
        "layers": layers.collect::<Value>(),
    });
    Ok((lines, json))
}

fn describe_adapter(location: &Path) -> Result<(Vec<String>, Value)> {
    let saved = SavedAdapter::open(location)?;
    let (config, layers) = (&saved.config, saved.layers());
    let peft = config.to_json();
    let architecture = config.base_model.as_deref().and_then(architecture_of);
    let method = [if config.dora { "DoRA" } else { "LoRA" }, if config.rslora { " with rsLoRA's scale" } else { "" }];
    let mut lines = vec![fact("Adapter", location.display())];
    lines.extend(Some(saved.format()).filter(|&format| format != "PEFT").map(|format| fact("Format", format)));
    lines.extend(config.base_model.iter().map(|base| fact("Base", base)));
    lines.extend(architecture.iter().map(|architecture| fact("Architecture", architecture)));
    let (rank, alpha, dropout) = (config.rank, config.alpha, &peft["lora_dropout"]);
    lines.push(fact("Method", format!("{}, rank {rank}, alpha {alpha}, dropout {dropout}", method.concat())));
    lines.push(fact("Parameters", with_commas(saved.parameters())));
    if !config.labels.is_empty() {
        lines.push(fact("Classes", config.labels.join(", ")));
    }
    if let Some(modules) = peft["modules_to_save"].as_array().filter(|modules| !modules.is_empty()) {
        lines.push(fact("Saved whole", modules.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", ")));
    }
    lines.extend(saved.usage.facts().into_iter().map(|(name, value)| fact(name, value)));
    lines.extend(table("Adapted layers", layers.iter().map(|(path, rank)| (path.as_ref(), format!("rank {rank}")))));
    let json = json!({
        "kind": "adapter",
        "format": saved.format(),
        "architecture": architecture,
        "base_model": config.base_model,
        "rank": rank,
        "alpha": alpha,
        "dropout": dropout,
        "dora": config.dora,
        "rslora": config.rslora,
        "labels": config.labels,
        "usage": saved.usage,
        "parameters": saved.parameters(),
        "layers": layers.iter().map(|(path, rank)| json!({ "name": path, "rank": rank })).collect::<Value>(),
    });
    Ok((lines, json))
}

/// An adapter does not record its architecture. The base's config does, where that is to be had.
fn architecture_of(base: &str) -> Option<String> {
    let config = checkpoint::read_json(&Source::open(base).ok()?.file("config.json").ok()??).ok()?;
    config["model_type"].as_str().map(str::to_owned)
}

fn fact(name: &str, value: impl std::fmt::Display) -> String {
    format!("{name:<13} {value}")
}

/// Lists layers under a heading, with those that differ only in their numbers on one line.
fn table<'a>(heading: &str, layers: impl Iterator<Item = (&'a str, String)>) -> Vec<String> {
    let mut rows: Vec<(String, String, &str, usize)> = Vec::new();
    for (path, detail) in layers {
        let parts = path.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part });
        let pattern = parts.collect::<Vec<_>>().join(".");
        match rows.iter_mut().find(|row| row.0 == pattern && row.1 == detail) {
            Some(row) => row.3 += 1,
            None => rows.push((pattern, detail, path, 1)),
        }
    }
    let name = |row: &(String, String, &str, usize)| if row.3 > 1 { row.0.clone() } else { row.2.to_owned() };
    let width = rows.iter().map(|row| name(row).len()).max().unwrap_or(0).min(100);
    let lines = rows.iter().map(|row| format!("  {:<width$}  {:>3} x {}", name(row), row.3, row.1));
    let heading = (!rows.is_empty()).then(|| format!("\n{heading} ({})", rows.iter().map(|row| row.3).sum::<usize>()));
    heading.into_iter().chain(lines).collect()
}
