//! `lora merge` and `lora export`.

use std::path::{Path, PathBuf};

use candle_core::DType;
use clap::Args;
use serde_json::json;

use super::flags::{ClassNamesFlag, ModelFlags, UnusedDeviceFlag};
use super::load::load;
use super::output::Output;
use super::table_flags::choice;
use crate::checkpoint::LoadOptions;
use crate::error::Result;
use crate::export::{GgufExport, GgufType, Original, Written};
use crate::registry::ArchRegistry;
use crate::runs::open;
use crate::terminal::shell_word;

#[derive(Debug, Args)]
#[command(after_help = "Example:\n  lora merge --adapter my-adapter --out my-model")]
pub(super) struct MergeFlags {
    /// A hub id, a folder or a weights file [default: the base that the adapter names]
    #[arg(long)]
    model: Option<PathBuf>,
    /// The PEFT adapter to merge: a hub id, a folder or a weights file
    #[arg(long)]
    adapter: PathBuf,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The type of the written weights [default: the checkpoint's, or f32 if that would lose the update]
    #[arg(long, value_name = "TYPE", value_parser = choice::<DType>())]
    dtype: Option<DType>,
    #[command(flatten)]
    classes: ClassNamesFlag,
    /// Write into a folder that is not empty, replacing a model there
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    device: UnusedDeviceFlag,
}

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  lora export --adapter my-adapter --out my-model.gguf --dtype q8_0
  lora export --adapter my-adapter --adapter-only --out my-adapter.gguf")]
pub(super) struct ExportFlags {
    #[command(flatten)]
    model: ModelFlags,
    /// The file to write
    #[arg(long, value_name = "FILE.gguf")]
    out: PathBuf,
    /// Write the adapter alone, for llama.cpp's --lora
    #[arg(long, requires = "adapter")]
    adapter_only: bool,
    /// The type of the written weights [default: f16, or f32 if that would lose the update]
    #[arg(long, value_name = "TYPE", value_parser = choice::<GgufType>())]
    dtype: Option<GgufType>,
    /// Also write a Modelfile beside it, for `ollama create`
    #[arg(long)]
    ollama: bool,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    device: UnusedDeviceFlag,
}

pub(super) fn merge(flags: &MergeFlags, output: &Output) -> Result<()> {
    flags.device.warn(output);
    let files = open(flags.model.as_deref(), Some(&flags.adapter), None)?;
    let options = LoadOptions::default().class_names(flags.classes.names());
    let (registry, load) = (&ArchRegistry::linked()?, &|| load(&files, options.clone(), output));
    let original = Original { files: &files, registry, load };
    let written = original.merge(&flags.out, flags.dtype, flags.overwrite)?;
    report(&flags.out, &written, output)
}

pub(super) fn export(flags: &ExportFlags, output: &Output) -> Result<()> {
    flags.device.warn(output);
    let files = flags.model.open(None)?;
    let (registry, load) = (&ArchRegistry::linked()?, &|| load(&files, LoadOptions::default(), output));
    let &ExportFlags { ref out, dtype, adapter_only, ollama, overwrite, .. } = flags;
    if let Some(format) = files.usage().format_in_words().filter(|format| adapter_only && format != "chat") {
        output.warning(format!(
            "a GGUF adapter cannot hold its format ({format}); ask it so, or leave out --adapter-only"
        ));
    }
    let export = GgufExport { out, dtype, adapter_only, ollama, overwrite };
    report(out, &Original { files: &files, registry, load }.export(&export)?, output)
}

fn report(out: &Path, written: &Written, output: &Output) -> Result<()> {
    let Written { dtype, instead_of, agreement, better, modelfile, projector, lacks_projector } = written;
    let reason = instead_of.map(|usual| format!(", since {usual} would lose part of it")).unwrap_or_default();
    output.note("Saved", format!("{} in {dtype}{reason}", out.display()));
    projector.iter().for_each(|file| output.note("Saved", format!("{}, for llama.cpp's --mmproj", file.display())));
    if *lacks_projector {
        output.warning(
            "its tower cannot be exported; the adapter leaves that unchanged, so give --mmproj the base's file",
        );
    }
    let kept = agreement.and_then(|agreement| agreement.kept());
    let checked = agreement.map(|agreement| {
        let kept = kept.map(|kept| format!(", and keeps {:.0}% of the adapter's effect", 100.0 * kept));
        format!(
            "read back, it agrees to {:.2}% on a short input{}",
            100.0 * agreement.overlap(),
            kept.unwrap_or_default()
        )
    });
    output.note("Checked", checked.as_deref().unwrap_or("only its weights, since this architecture reads no GGUF"));
    if let Some(better) = better {
        let fix = format!("--dtype {better} would keep it, as does the unmerged adapter");
        output.warning(format!("rounding to {dtype} has undone much of what the adapter learnt, or drowned it; {fix}"));
    }
    modelfile.iter().for_each(|file| output.note("Try", format!("ollama create my-model -f {}", shell_word(file))));
    let agreement = agreement.map(|agreement| agreement.overlap());
    let projector = projector.as_ref().map(|file| file.display().to_string());
    output.json(json!({ "out": out.display().to_string(), "dtype": dtype, "agreement": agreement, "kept": kept, "mmproj": projector }))
}
