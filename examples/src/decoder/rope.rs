//! The frequencies of rotary position embeddings.

use std::f64::consts::TAU;

use lora_core::Result;
use lora_core::ops::Rope;
use serde_json::{Map, Value};

use crate::settings::Settings;

/// A type that only a GGUF file has: it lists what each frequency is divided by.
pub(super) const LISTED: &str = "gguf_divisors";
/// llama.cpp's divisor for a pair that does not turn.
pub(super) const STILL: f64 = 1e30;

#[derive(Debug, Clone)]
pub(crate) struct RopeConfig {
    head_dim: usize,
    /// How much of a head turns.
    pub(crate) rotated: usize,
    pub(crate) theta: f64,
    pub(super) scaling: Scaling,
    /// What each frequency is divided by in a short sequence.
    pub(super) divisors: Vec<f64>,
    pub(super) magnitude: f64,
    pub(super) trained_len: usize,
    /// For short sequences, and for longer ones where they are all alike. Clones share their tables.
    built: [Rope; 2],
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Scaling {
    None,
    Linear(f64),
    /// Only the divisors describe it.
    Divided,
    /// `has_usual_ramp` says whether the ramp is where llama.cpp has it.
    Yarn {
        factor: f64,
        has_usual_ramp: bool,
    },
    /// Past the trained length, these are the divisors.
    Long(Vec<f64>),
    /// Past the trained length, theta grows with the sequence.
    Dynamic(f64),
}

/// Where a config has one rotation's settings, and what holds if it has none.
#[derive(Clone, Copy)]
pub(crate) struct RopeKeys<'a> {
    /// The objects that may have a setting, by preference.
    pub(crate) sections: &'a [&'a str],
    /// The key of theta outside those, and its usual value.
    pub(crate) theta: (&'a str, f64),
    /// The usual share of a head that turns, in a family where that is a setting.
    pub(crate) share: Option<f64>,
    pub(crate) kind: &'a str,
    /// Phi-3 has a usual trained length, and older names for LongRoPE.
    pub(crate) is_phi: bool,
}

impl RopeKeys<'static> {
    /// For one rotation in all blocks: `rope_scaling` of transformers 4, or `rope_parameters` of transformers 5.
    pub(crate) fn shared(settings: Settings, theta: f64) -> Result<Self> {
        let scaling: Option<Map<String, Value>> = settings.0.setting("rope_scaling")?;
        let sections: &[_] =
            if scaling.is_some_and(|it| !it.is_empty()) { &["rope_scaling"] } else { &["rope_parameters"] };
        let parameters: Map<String, Value> = settings.0.setting(sections[0])?.unwrap_or_default();
        if let Some((name, nested)) = parameters.into_iter().find(|(_, value)| value.is_object()) {
            return Err(settings.unsupported(
                &format!("{}.{name}", sections[0]),
                nested,
                "all layers must share one rotation",
            ));
        }
        Ok(Self { sections, theta: ("rope_theta", theta), share: None, kind: "default", is_phi: false })
    }
}

impl RopeConfig {
    pub(crate) fn read(settings: Settings, keys: RopeKeys, head_dim: usize, context_len: usize) -> Result<Self> {
        let is_set = |key: &String| settings.0.setting::<Value>(key).is_ok_and(|value| value.is_some());
        let stated = |name: &str| keys.sections.iter().map(|section| format!("{section}.{name}")).find(is_set);
        let key = |name: &str| stated(name).unwrap_or_else(|| format!("{}.{name}", keys.sections[0]));
        let number = |name: &str, usual: Option<f64>| settings.positive(&key(name), usual);
        settings.only("rope_interleaved", false)?;

        let kind_key = stated("rope_type").unwrap_or_else(|| key("type"));
        let kind: String = settings.0.setting(&kind_key)?.unwrap_or_else(|| keys.kind.to_owned());
        let share_key = stated("partial_rotary_factor").unwrap_or_else(|| "partial_rotary_factor".to_owned());
        if keys.share.is_none() && kind != "proportional" {
            settings.only(&share_key, 1)?;
        }
        let turning = (head_dim as f64 * settings.positive(&share_key, keys.share.unwrap_or(1.0))?.min(1.0)) as usize;
        let rotated = if kind == "proportional" { head_dim } else { turning };
        if rotated == 0 || !rotated.is_multiple_of(2) {
            return Err(settings.0.setting_error(
                "head_dim",
                format!("is {head_dim}, but rotation needs an even size, and not {rotated}"),
            ));
        }
        const TRAINED_LEN: &str = "original_max_position_embeddings";
        let usual_len = if keys.is_phi { 4096 } else { settings.size_or(&key(TRAINED_LEN), context_len)? };
        let trained_len = if kind == "dynamic" { context_len } else { settings.size_or(TRAINED_LEN, usual_len)? };
        let theta = number("rope_theta", Some(settings.positive(keys.theta.0, keys.theta.1)?))?;
        let stretch = || number("factor", Some(context_len as f64 / trained_len as f64));
        let list = |name: &str| match settings.0.setting::<Vec<f64>>(&key(name))? {
            Some(list) if list.len() == rotated / 2 && list.iter().all(|&it| it > 0.0) => Ok(list),
            _ => Err(settings.0.setting_error(&key(name), format!("must list {} positive numbers", rotated / 2))),
        };

        let (pairs, frequency) = (0..rotated / 2, |pair| f64::from(plain(theta, pair, rotated)));
        let blend = |kept: f64, factor: f64| 1.0 / (kept + (1.0 - kept) / factor);
        let (scaling, divisors, magnitude) = match kind.as_str() {
            "default" => (Scaling::None, vec![1.0; pairs.len()], None),
            "dynamic" if rotated > 2 => (Scaling::Dynamic(number("factor", None)?), vec![1.0; pairs.len()], None),
            "linear" => {
                number("factor", None).map(|factor| (Scaling::Linear(factor), vec![factor; pairs.len()], None))?
            }
            // Waves that turned often within the trained length are kept, slow ones are stretched, with a ramp between.
            "llama3" => {
                let [factor, low, high] =
                    [number("factor", None)?, number("low_freq_factor", None)?, number("high_freq_factor", None)?];
                let kept = |pair| match trained_len as f64 * frequency(pair) / TAU {
                    turns if turns <= low => 0.0,
                    turns if turns >= high => 1.0,
                    turns => (turns - low) / (high - low),
                };
                (Scaling::Divided, pairs.map(|pair| blend(kept(pair), factor)).collect(), None)
            }
            "proportional" => {
                let factor = number("factor", Some(1.0))?;
                (Scaling::Divided, pairs.map(|pair| if pair < turning / 2 { factor } else { STILL }).collect(), None)
            }
            LISTED => (Scaling::Divided, list("divisors")?, None),
            _ if kind == "longrope" || (keys.is_phi && ["su", "yarn"].contains(&kind.as_str())) => {
                let magnitude = (1.0 + stretch()?.max(1.0).ln() / (trained_len.max(2) as f64).ln()).sqrt();
                (Scaling::Long(list("long_factor")?), list("short_factor")?, Some(magnitude))
            }
            // The same idea, with a ramp over the pairs' places.
            "yarn" => {
                let (factor, turns) = (stretch()?, [number("beta_fast", Some(32.0))?, number("beta_slow", Some(1.0))?]);
                let is_truncated = settings.flag(&key("truncate"), true)?;
                let [low, high] =
                    turns.map(|turns| rotated as f64 * (trained_len as f64 / (turns * TAU)).ln() / (2.0 * theta.ln()));
                let [low, high] = if is_truncated { [low.floor(), high.ceil()] } else { [low, high] };
                let (low, high) = (low.max(0.0), high.min(rotated as f64 - 1.0));
                let kept =
                    |pair| 1.0 - ((pair as f64 - low) / if high == low { 0.001 } else { high - low }).clamp(0.0, 1.0);
                let magnitude = match [settings.0.setting(&key("mscale"))?, settings.0.setting(&key("mscale_all_dim"))?]
                {
                    [Some(own), Some(of_all)] if own != 0.0 && of_all != 0.0 => {
                        yarn_magnitude(factor, own) / yarn_magnitude(factor, of_all)
                    }
                    _ => yarn_magnitude(factor, 1.0),
                };
                let scaling = Scaling::Yarn { factor, has_usual_ramp: is_truncated && turns == [32.0, 1.0] };
                (scaling, pairs.map(|pair| blend(kept(pair), factor)).collect(), Some(magnitude))
            }
            _ => {
                return Err(settings.unsupported(
                    &kind_key,
                    kind,
                    "default, linear, dynamic, llama3, yarn, longrope and proportional are",
                ));
            }
        };
        let magnitude = magnitude.map_or(Ok(1.0), |usual| number("attention_factor", Some(usual)))?;
        let build = |divisors: &[f64]| build(theta, divisors).within(head_dim).magnified(magnitude);
        let built = [build(&divisors), build(if let Scaling::Long(long) = &scaling { long } else { &divisors })];
        Ok(Self { head_dim, rotated, theta, scaling, divisors, magnitude, trained_len, built })
    }

    /// As [`read`](Self::read), for a model that has no way to follow a sequence's length.
    pub(crate) fn read_fixed(settings: Settings, keys: RopeKeys, head_dim: usize, context_len: usize) -> Result<Self> {
        let rope = Self::read(settings, keys, head_dim, context_len)?;
        match rope.stage(usize::MAX) {
            0 => Ok(rope),
            _ => {
                Err(settings.0.setting_error(keys.sections[0], "dynamic and longrope are not supported in this family"))
            }
        }
    }

    /// The rotation of short sequences.
    pub(crate) fn build(&self) -> Rope {
        self.built[0].clone()
    }

    /// The radians a position by which that turns each pair.
    pub(crate) fn frequencies(&self) -> Vec<f32> {
        frequencies(self.theta, &self.divisors)
    }

    /// The same for lengths that rotate alike, and 0 for the short ones.
    pub(crate) fn stage(&self, length: usize) -> usize {
        match self.scaling {
            Scaling::Long(_) => usize::from(length > self.trained_len),
            Scaling::Dynamic(_) => length.saturating_sub(self.trained_len),
            _ => 0,
        }
    }

    /// The rotation of a batch whose longest sequence has `length`, unless it is that of short ones.
    pub(crate) fn at(&self, length: usize) -> Option<Rope> {
        (self.stage(length) > 0).then(|| {
            let Scaling::Dynamic(factor) = self.scaling else { return self.built[1].clone() };
            let (stretch, rotated) =
                (factor * length as f64 / self.trained_len as f64 - (factor - 1.0), self.rotated as f64);
            build(self.theta * stretch.powf(rotated / (rotated - 2.0)), &self.divisors).within(self.head_dim)
        })
    }

    /// Configs with these scalings often state only the length that the model was trained on.
    pub(crate) fn context_len(&self, stated: usize) -> usize {
        match self.scaling {
            Scaling::Yarn { factor, .. } | Scaling::Dynamic(factor) => {
                stated.max(((factor * self.trained_len as f64) as usize).min(1 << 24))
            }
            _ => stated,
        }
    }

    pub(crate) fn lists_divisors(&self) -> bool {
        self.scaling == Scaling::Divided
    }

    pub(crate) fn is_scaled(&self) -> bool {
        self.scaling != Scaling::None
    }
}

pub(super) fn yarn_magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

/// In f32, as transformers has it: far into a sequence, the rounding shows.
fn plain(theta: f64, pair: usize, rotated: usize) -> f32 {
    1.0 / (theta as f32).powf((2 * pair) as f32 / rotated as f32)
}

fn build(theta: f64, divisors: &[f64]) -> Rope {
    Rope::new(frequencies(theta, divisors))
}

fn frequencies(theta: f64, divisors: &[f64]) -> Vec<f32> {
    let frequency = |(pair, &divisor): (usize, &f64)| match divisor < STILL / 2.0 {
        true => (f64::from(plain(theta, pair, 2 * divisors.len())) / divisor) as f32,
        false => 0.0,
    };
    divisors.iter().enumerate().map(frequency).collect()
}
