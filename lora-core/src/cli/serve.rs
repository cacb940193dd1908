//! `lora serve`.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::flags::{DeviceFlags, With};
use super::load::load;
use super::output::Output;
use crate::adapter::AdapterInfo;
use crate::checkpoint::LoadOptions;
use crate::config::TaskName;
use crate::error::{Error, Result};
use crate::runs::open;
use crate::serve::{ServeOptions, Server};
use crate::terminal::{listed, quoted};

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  lora serve --adapter my-adapter
  lora serve --model MODEL --adapter sql=runs/a --adapter pirate=runs/b --port 8080

A request's \"model\" is an adapter's name, or base.")]
pub(super) struct Flags {
    /// A hub id, a folder or a weights file [default: the base that the adapters name]
    #[arg(long, required_unless_present = "adapter")]
    model: Option<PathBuf>,
    /// An adapter to offer; without NAME= it takes its folder's name. Any number
    #[arg(long, value_name = "NAME=PATH")]
    adapter: Vec<String>,
    /// The address to listen on; any but the loopback address needs --api-key [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// With 0, the system picks one [default: 8000]
    #[arg(long)]
    port: Option<u16>,
    /// What requests must bring as their bearer token [default: $LORA_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Requests that are answered at once [default: 16]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Requests that may wait beside those [default: 64]
    #[arg(long, value_name = "N")]
    queue: Option<usize>,
    /// Megabytes for the keys and values of running requests and earlier prompts [default: 2000]
    #[arg(long, value_name = "MB")]
    cache_mb: Option<usize>,
    /// The most new tokens for a request that names no limit [default: 1024]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// The size of an image after resizing, as an edge in pixels [default: each adapter's, or the checkpoint's]
    #[arg(long, value_name = "PIXELS")]
    image_size: Option<usize>,
    /// A Jinja chat template to use instead of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceFlags,
}

pub(super) fn run(flags: &Flags, output: &Output) -> Result<()> {
    flags.device.warn_of_idle(output);
    let options = ServeOptions::default()
        .with(flags.host.as_ref(), ServeOptions::host)
        .with(flags.port, ServeOptions::port)
        .with(flags.api_key.clone().or(std::env::var("LORA_API_KEY").ok()), ServeOptions::api_key)
        .with(flags.batch_size, ServeOptions::batch_size)
        .with(flags.queue, ServeOptions::queue)
        .with(flags.cache_mb, ServeOptions::cache_mb)
        .with(flags.image_size, ServeOptions::image_size)
        .with(flags.max_tokens, ServeOptions::max_tokens);
    let adapters: Vec<(&str, &str)> = flags.adapter.iter().map(|given| named(given)).collect();
    let base = flags.model.clone().map_or_else(|| common_base(&adapters), Ok)?;
    let files = open(Some(&base), None, flags.chat_template.as_deref())?;
    let loading = LoadOptions { shared: (!adapters.is_empty()).then(Default::default), ..flags.device.load_options()? };
    // An encoder that has no head of its own still gives embeddings.
    let embedder = |refusal| load(&files, loading.clone().task(TaskName::Embed), output).map_err(|_| refusal);
    let mut server =
        Server::bind(load(&files, loading.clone(), output).or_else(embedder)?, &files.checkpoint, options)?;
    server.loading = loading;
    adapters.iter().try_for_each(|(name, path)| server.add_adapter(name, path))?;

    let (url, names) = (
        format!("http://{}/v1", server.address()),
        Vec::from_iter(adapters.iter().map(|(name, _)| *name).chain(["base"])),
    );
    output.note("Serving", format!("{url} with the models {}", listed(&names)));
    output.json(json!({ "url": url, "models": names }))?;
    server.run()
}

fn named(given: &str) -> (&str, &str) {
    let own_name = || (Path::new(given).file_name().and_then(|name| name.to_str()).unwrap_or(given), given);
    given.split_once('=').filter(|_| !Path::new(given).exists()).unwrap_or_else(own_name)
}

fn common_base(adapters: &[(&str, &str)]) -> Result<PathBuf> {
    let mut common = String::new();
    for (_, path) in adapters {
        let info = AdapterInfo::open(path)?;
        let base = info.base_model().ok_or_else(|| Error::file(path, "does not name its base model; pass --model"))?;
        if !common.is_empty() && common != base {
            let (base, common) = (quoted(base), quoted(&common));
            return Err(Error::file(
                path,
                format!("is for {base}, and another adapter for {common}; pass --model if those are one"),
            ));
        }
        base.clone_into(&mut common);
    }
    Ok(common.into())
}
