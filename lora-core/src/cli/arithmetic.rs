//! `lora combine`, `lora resize` and `lora extract`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::flags::With;
use super::output::Output;
use super::table_flags::choice;
use crate::arithmetic::{Combination, Extraction, Method, Written};
use crate::error::{Error, Result};
use crate::setting::WEIGHTS;
use crate::terminal::counted;

#[derive(Debug, Args)]
struct OutFlags {
    /// The folder for the new adapter
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Write into a folder that is not empty, replacing an adapter there
    #[arg(long)]
    overwrite: bool,
}

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  lora combine --adapter legal --adapter polite --weights 0.7,0.3 --out mixed
  lora combine --adapter legal --adapter polite --method ties --rank 16 --out mixed")]
pub(super) struct CombineFlags {
    /// A PEFT adapter: a hub id, a folder or a weights file. Give it once for each
    #[arg(long, required = true)]
    adapter: Vec<PathBuf>,
    /// What each update is multiplied by, as in 0.7,0.3 [default: 1 for each]
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',', allow_hyphen_values = true)]
    weights: Option<Vec<f64>>,
    /// The weighted sum, or TIES or DARE, which thin the updates out so that they interfere less [default: exact]
    #[arg(long, value_parser = choice::<Method>())]
    method: Option<Method>,
    /// The new adapter's rank [default: the sum of the ranks; for ties and dare, the largest]
    #[arg(long)]
    rank: Option<usize>,
    /// The share of each update's values that ties and dare keep [default: 0.5]
    #[arg(long, value_name = "SHARE")]
    density: Option<f64>,
    /// Fixes what dare keeps [default: 0]
    #[arg(long)]
    seed: Option<u64>,
    /// The base of all adapters, where they name it in different ways
    #[arg(long)]
    model: Option<PathBuf>,
    #[command(flatten)]
    out: OutFlags,
}

#[derive(Debug, Args)]
#[command(after_help = "Example:\n  lora resize --adapter my-adapter --rank 4 --out smaller")]
pub(super) struct ResizeFlags {
    /// A PEFT adapter: a hub id, a folder or a weights file
    #[arg(long)]
    adapter: PathBuf,
    /// The new adapter's rank
    #[arg(long)]
    rank: usize,
    /// The base that the new adapter names [default: the one that the adapter names]
    #[arg(long)]
    model: Option<PathBuf>,
    #[command(flatten)]
    out: OutFlags,
}

#[derive(Debug, Args)]
#[command(after_help = "\
Example:
  lora extract --model HuggingFaceTB/SmolLM2-360M --from HuggingFaceTB/SmolLM2-360M-Instruct --rank 32 --out instruct")]
pub(super) struct ExtractFlags {
    /// The base: a hub id, a folder or a weights file
    #[arg(long)]
    model: PathBuf,
    /// Its fine-tuned copy
    #[arg(long, value_name = "MODEL")]
    from: PathBuf,
    /// The new adapter's rank
    #[arg(long)]
    rank: usize,
    #[command(flatten)]
    out: OutFlags,
}

pub(super) fn combine(flags: &CombineFlags, output: &Output) -> Result<()> {
    let weights = flags.weights.clone().unwrap_or_else(|| vec![1.0; flags.adapter.len()]);
    if weights.len() != flags.adapter.len() {
        let (weights, adapters) = (counted(weights.len(), "number"), counted(flags.adapter.len(), "adapter"));
        return Err(Error::setting(WEIGHTS, format!("has {weights} for {adapters}; give one for each")));
    }
    let method = flags.method.unwrap_or_default();
    let idle = [
        ("--density", flags.density.is_some() && method == Method::Exact),
        ("--seed", flags.seed.is_some() && method != Method::Dare),
    ];
    idle.iter()
        .filter(|(_, is_idle)| *is_idle)
        .for_each(|(flag, _)| output.warning(format!("{flag} has no effect with this --method")));
    let combination = Combination::new(flags.adapter.iter().zip(weights))
        .method(method)
        .with(flags.rank, Combination::rank)
        .with(flags.density, Combination::density)
        .with(flags.seed, Combination::seed)
        .with(flags.model.as_ref(), Combination::model);
    report(combination.overwrite(flags.out.overwrite).save(&flags.out.out)?, &flags.out, output)
}

pub(super) fn resize(flags: &ResizeFlags, output: &Output) -> Result<()> {
    let resized = Combination::resize(&flags.adapter, flags.rank).with(flags.model.as_ref(), Combination::model);
    report(resized.overwrite(flags.out.overwrite).save(&flags.out.out)?, &flags.out, output)
}

pub(super) fn extract(flags: &ExtractFlags, output: &Output) -> Result<()> {
    let extraction = Extraction::new(&flags.model, &flags.from, flags.rank).overwrite(flags.out.overwrite);
    report(extraction.save(&flags.out.out)?, &flags.out, output)
}

fn report(Written { kept, rank }: Written, OutFlags { out, .. }: &OutFlags, output: &Output) -> Result<()> {
    output.note("Saved", format!("{}, of rank {rank}; it keeps {:.1}% of the update", out.display(), 100.0 * kept));
    output.json(json!({ "out": out.display().to_string(), "kept": kept, "rank": rank }))
}
