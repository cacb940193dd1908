//! The frequencies of rotary position embeddings.

use std::f64::consts::TAU;

use lora_core::Result;
use lora_core::ops::Rope;
use serde_json::Value;

use crate::settings::Settings;

/// Reads `rope_theta` and `rope_scaling` of transformers 4, or `rope_parameters` of transformers 5.
pub(super) fn read_rope(settings: Settings, head_dim: usize, context_len: usize) -> Result<Rope> {
    let scaling: Option<serde_json::Map<String, Value>> = settings.0.setting("rope_scaling")?;
    let section = if scaling.is_some_and(|scaling| !scaling.is_empty()) { "rope_scaling" } else { "rope_parameters" };
    let key = |name: &str| format!("{section}.{name}");
    let parameters: serde_json::Map<String, Value> = settings.0.setting(section)?.unwrap_or_default();
    if let Some((name, nested)) = parameters.iter().find(|(_, value)| value.is_object()) {
        return Err(settings.unsupported(&key(name), nested.clone(), "all layers must share one rotation"));
    }
    settings.only("partial_rotary_factor", 1)?;
    settings.only(&key("partial_rotary_factor"), 1)?;
    settings.only("rope_interleaved", false)?;
    if !head_dim.is_multiple_of(2) {
        return Err(settings.0.setting_error("head_dim", format!("is {head_dim}, but rotation needs an even size")));
    }

    let theta = settings.positive(&key("rope_theta"), settings.positive("rope_theta", 10_000.0)?)?;
    // In f32, as transformers has it: far into a sequence, the rounding shows.
    let plain = (0..head_dim / 2).map(|pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / head_dim as f32));

    let kind_key = key(if parameters.contains_key("rope_type") { "rope_type" } else { "type" });
    let frequencies = match settings.0.setting::<String>(&kind_key)?.as_deref() {
        None | Some("default") => plain.collect(),
        Some("linear") => {
            let factor = settings.positive(&key("factor"), None)? as f32;
            plain.map(|frequency| frequency / factor).collect()
        }
        Some("llama3") => {
            let factor = settings.positive(&key("factor"), None)?;
            let low = settings.positive(&key("low_freq_factor"), None)?;
            let high = settings.positive(&key("high_freq_factor"), None)?;
            let trained_len = settings.size_or(&key("original_max_position_embeddings"), context_len)? as f64;
            // Waves that turned often within the trained length are kept, slow ones are stretched, with a ramp between.
            let stretch = |frequency: f64| {
                let turns = trained_len * frequency / TAU;
                let kept = if turns <= low {
                    0.0
                } else if turns >= high {
                    1.0
                } else {
                    (turns - low) / (high - low)
                };
                frequency * (kept + (1.0 - kept) / factor)
            };
            plain.map(|frequency| stretch(frequency.into()) as f32).collect()
        }
        Some(other) => return Err(settings.unsupported(&kind_key, other, "default, linear and llama3 are")),
    };
    Ok(Rope::new(frequencies))
}
