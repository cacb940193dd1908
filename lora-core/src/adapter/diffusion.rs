//! The names that a diffusion model's layer has in the original code and in diffusers. A file may use either.

/// Which rows of a file's update go to which of a weight. Fused pieces start at multiples of the input's width.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Rows {
    All,
    /// The update is for this piece of a fused weight.
    IntoPiece(usize),
    /// The weight takes this piece of a fused update.
    FromPiece(usize),
    /// The shift and the scale change places.
    SwappedHalves,
}

/// Whether the model has a layer at this path.
pub(super) type HasLayer<'a> = &'a dyn Fn(&str) -> bool;

/// A name in the original code, and those in diffusers that it fuses.
type Names = (&'static str, &'static [&'static str]);

const FLUX_ENDS: &[Names] = &[
    ("img_in", &["x_embedder"]),
    ("txt_in", &["context_embedder"]),
    ("time_in.in_layer", &["time_text_embed.timestep_embedder.linear_1"]),
    ("time_in.out_layer", &["time_text_embed.timestep_embedder.linear_2"]),
    ("vector_in.in_layer", &["time_text_embed.text_embedder.linear_1"]),
    ("vector_in.out_layer", &["time_text_embed.text_embedder.linear_2"]),
    ("guidance_in.in_layer", &["time_text_embed.guidance_embedder.linear_1"]),
    ("guidance_in.out_layer", &["time_text_embed.guidance_embedder.linear_2"]),
    ("final_layer.linear", &["proj_out"]),
    (FLUX_LAST_MODULATION, &["norm_out.linear"]),
];
const FLUX_LAST_MODULATION: &str = "final_layer.adaLN_modulation.1";
const FLUX_DOUBLE: &[Names] = &[
    ("img_attn.qkv", &["attn.to_q", "attn.to_k", "attn.to_v"]),
    ("txt_attn.qkv", &["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"]),
    ("img_attn.proj", &["attn.to_out.0"]),
    ("txt_attn.proj", &["attn.to_add_out"]),
    ("img_mlp.0", &["ff.net.0.proj"]),
    ("img_mlp.2", &["ff.net.2"]),
    ("txt_mlp.0", &["ff_context.net.0.proj"]),
    ("txt_mlp.2", &["ff_context.net.2"]),
    ("img_mod.lin", &["norm1.linear"]),
    ("txt_mod.lin", &["norm1_context.linear"]),
];
const FLUX_SINGLE: &[Names] = &[
    ("linear1", &["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"]),
    ("linear2", &["proj_out"]),
    ("modulation.lin", &["norm.linear"]),
];

/// In diffusers, and in the original code.
const UNET_ENDS: [(&str, &str); 6] = [
    ("conv_in", "input_blocks.0.0"),
    ("conv_out", "out.2"),
    ("time_embedding.linear_1", "time_embed.0"),
    ("time_embedding.linear_2", "time_embed.2"),
    ("add_embedding.linear_1", "label_emb.0.0"),
    ("add_embedding.linear_2", "label_emb.0.2"),
];
const RESNET: [(&str, &str); 4] = [
    ("conv1", "in_layers.2"),
    ("conv2", "out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
];

/// What else a file may call the layer at `path`.
pub(super) fn other_names(path: &str, has: HasLayer<'_>) -> Vec<(String, Rows)> {
    let mut names = in_flux(path);
    names.extend(in_original_unet(path, has).map(|name| (name, Rows::All)));
    names
}

/// The index that follows `list`, and the rest.
fn block_of<'a>(path: &'a str, list: &str) -> Option<(usize, &'a str)> {
    let (index, rest) = path.strip_prefix(list)?.strip_prefix('.')?.split_once('.')?;
    Some((index.parse::<u16>().ok()?.into(), rest))
}

fn in_flux(path: &str) -> Vec<(String, Rows)> {
    let lists = [
        ("double_blocks", "transformer_blocks", FLUX_DOUBLE),
        ("single_blocks", "single_transformer_blocks", FLUX_SINGLE),
    ];
    let in_block = lists.into_iter().find_map(|(original, diffusers, names)| {
        let (index, _) = block_of(path, original).or_else(|| block_of(path, diffusers))?;
        Some((format!("{original}.{index}."), format!("{diffusers}.{index}."), names))
    });
    let (original, diffusers, names) = in_block.unwrap_or((String::new(), String::new(), FLUX_ENDS));
    let mut found = Vec::new();
    for (fused, pieces) in names {
        for (place, piece) in pieces.iter().enumerate() {
            let rows = |of_piece| match pieces {
                _ if *fused == FLUX_LAST_MODULATION => Rows::SwappedHalves,
                [_] => Rows::All,
                _ => of_piece,
            };
            if path.strip_prefix(&original) == Some(fused) {
                found.push((format!("{diffusers}{piece}"), rows(Rows::IntoPiece(place))));
            } else if path.strip_prefix(&diffusers) == Some(piece) {
                found.push((format!("{original}{fused}"), rows(Rows::FromPiece(place))));
            }
        }
    }
    found
}

/// The original code numbers a UNet's blocks straight through, with those that resample among them.
fn in_original_unet(path: &str, has: HasLayer<'_>) -> Option<String> {
    let look_up = |names: &[(&str, &'static str)], name: &str| Some(names.iter().find(|it| it.0 == name)?.1);
    let per_level = || 1 + (0..64).take_while(|index| has(&format!("down_blocks.0.resnets.{index}.conv1"))).count();
    let in_level = |list: &str, first: usize, rest: &str| match block_of(rest, "resnets") {
        Some((index, layer)) => Some(format!("{list}.{}.0.{}", first + index, look_up(&RESNET, layer)?)),
        None => block_of(rest, "attentions").map(|(index, layer)| format!("{list}.{}.1.{layer}", first + index)),
    };
    if let Some((level, rest)) = block_of(path, "down_blocks") {
        return match rest {
            "downsamplers.0.conv" => Some(format!("input_blocks.{}.0.op", (level + 1) * per_level())),
            _ => in_level("input_blocks", 1 + level * per_level(), rest),
        };
    }
    if let Some((level, rest)) = block_of(path, "up_blocks") {
        let place = || 1 + usize::from(has(&format!("up_blocks.{level}.attentions.0.proj_in")));
        return match rest {
            "upsamplers.0.conv" => Some(format!("output_blocks.{}.{}.conv", (level + 1) * per_level() - 1, place())),
            _ => in_level("output_blocks", level * per_level(), rest),
        };
    }
    let Some(rest) = path.strip_prefix("mid_block.") else { return look_up(&UNET_ENDS, path).map(str::to_owned) };
    match block_of(rest, "resnets") {
        Some((index, layer)) => Some(format!("middle_block.{}.{}", 2 * index, look_up(&RESNET, layer)?)),
        None => block_of(rest, "attentions").map(|(_, layer)| format!("middle_block.1.{layer}")),
    }
}
