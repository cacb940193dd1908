//! What llama.cpp calls each decoder's settings and layers.

use std::f64::consts::TAU;

use candle_core::{Device, Tensor};
use serde_json::Value;

use super::cannot;
use super::file::{GgufFile, GgufType, Meta};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::model::NamedLayer;
use crate::task::Model;

/// Layers outside the blocks, by the last part of their path.
const OUTER_LAYERS: [(&str, &str); 6] = [
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("wte", "token_embd"),
    ("wpe", "position_embd"),
    ("ln_f", "output_norm"),
];

/// Layers by their path within a block.
const BLOCK_LAYERS: [(&str, &str); 17] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("ln_1", "attn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("ln_2", "ffn_norm"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
];

#[derive(Clone, Copy, PartialEq)]
enum Design {
    /// Mistral too.
    Llama,
    Qwen2,
    Qwen3,
    Gpt2,
}

pub(super) struct Family<'a> {
    design: Design,
    config: &'a Value,
    is_mistral: bool,
    heads: usize,
    kv_heads: usize,
}

/// Where a layer goes in the file.
pub(super) struct Place {
    /// Without `.weight` or `.bias`.
    pub(super) name: String,
    pub(super) takes_bias: bool,
    /// Whether llama.cpp reads the tensor directly, so that it must be f32 and takes no adapter.
    pub(super) is_precise: bool,
    /// The number of heads, if the rows of each are to be interleaved.
    rotary_heads: Option<usize>,
}

impl Place {
    /// transformers' rope pairs a head's row `i` with `i + half`; llama.cpp's Llama pairs neighbours.
    pub(super) fn reorder(&self, rows: Tensor) -> Result<Tensor> {
        let Some(heads) = self.rotary_heads else { return Ok(rows) };
        let halves = rows.reshape((heads, 2, rows.dim(0)? / heads / 2, ()))?;
        Ok(halves.transpose(1, 2)?.reshape(rows.shape())?)
    }
}

impl<'a> Family<'a> {
    pub(super) fn of(model: &Model, checkpoint: &'a Checkpoint) -> Result<Self> {
        let design = match model.architecture() {
            "llama" | "mistral" => Design::Llama,
            "qwen2" => Design::Qwen2,
            "qwen3" => Design::Qwen3,
            "gpt2" => Design::Gpt2,
            other => {
                return Err(cannot(format!("it is a {other}, not a llama, mistral, qwen2, qwen3 or gpt2 decoder")));
            }
        };
        let config = checkpoint.config().unwrap_or(&Value::Null);
        let count = |key: &str| config[key].as_u64().filter(|&count| count > 0).map(|count| count as usize);
        let heads = count("num_attention_heads").or(count("n_head"));
        let heads = heads.ok_or_else(|| cannot("its config.json does not give the number of attention heads"))?;
        let is_mistral = model.architecture() == "mistral";
        let kv_heads = count("num_key_value_heads").unwrap_or(heads);
        Ok(Self { design, config, is_mistral, heads, kv_heads })
    }

    pub(super) fn architecture(&self) -> &'static str {
        match self.design {
            Design::Llama => "llama",
            Design::Qwen2 => "qwen2",
            Design::Qwen3 => "qwen3",
            Design::Gpt2 => "gpt2",
        }
    }

    pub(super) fn place(&self, named: &NamedLayer) -> Result<Place> {
        let parts: Vec<&str> = named.path.split('.').collect();
        let block = parts.iter().position(|part| part.parse::<usize>().is_ok());
        let (names, key) = match block {
            Some(at) => (&BLOCK_LAYERS[..], parts[at + 1..].join(".")),
            None => (&OUTER_LAYERS[..], parts[parts.len() - 1].to_owned()),
        };
        let found = names.iter().find(|(path, _)| *path == key);
        let &(_, role) = found.ok_or_else(|| cannot(format!("llama.cpp has no layer like {}", named.path)))?;
        let takes_bias = match self.design {
            Design::Llama => block.is_some() && !role.ends_with("norm"),
            Design::Qwen2 => matches!(role, "attn_q" | "attn_k" | "attn_v"),
            Design::Qwen3 => false,
            Design::Gpt2 => role != "output",
        };
        let rotary_heads = match (self.design, role) {
            (Design::Llama, "attn_q") => Some(self.heads),
            (Design::Llama, "attn_k") => Some(self.kv_heads),
            _ => None,
        };
        let name = block.map_or(role.to_owned(), |at| format!("blk.{}.{role}", parts[at]));
        Ok(Place { name, takes_bias, is_precise: role == "position_embd", rotary_heads })
    }

    /// Writes the sizes, which come from the weights, and the settings.
    pub(super) fn describe(&self, file: &mut GgufFile<'_>, model: &Model, layers: &[NamedLayer]) -> Result<()> {
        let dims = |name: &str| {
            let found = layers.iter().find(|named| self.place(named).is_ok_and(|place| place.name == name));
            found.map(|named| named.layer.dims()).ok_or_else(|| cannot(format!("it has no layer for {name}")))
        };
        let is_block_norm =
            |named: &&NamedLayer| self.place(named).is_ok_and(|place| place.name.ends_with("attn_norm"));
        let (table, context) = (dims("token_embd")?, model.context_len().unwrap_or_default());
        let sizes = [
            ("vocab_size", table[0]),
            ("embedding_length", table[1]),
            // llama.cpp has no sliding window for these, and agrees with one for as long as it holds all tokens.
            ("context_length", self.window().map_or(context, |window| window.min(context))),
            ("block_count", layers.iter().filter(is_block_norm).count()),
            ("feed_forward_length", dims("blk.0.ffn_up")?[0]),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
        ];
        for (key, size) in sizes {
            self.set_size(file, key, size);
        }
        if self.design == Design::Gpt2 {
            self.require("activation_function", &["gelu_new".into(), "gelu_pytorch_tanh".into(), "gelu_fast".into()])?;
            self.require("scale_attn_weights", &[true.into()])?;
            self.require("scale_attn_by_inverse_layer_idx", &[false.into()])?;
            self.set_number(
                file,
                "attention.layer_norm_epsilon",
                self.config["layer_norm_epsilon"].as_f64().unwrap_or(1e-5),
            );
            return Ok(());
        }
        self.require("hidden_act", &["silu".into(), "swish".into()])?;
        self.set_number(file, "attention.layer_norm_rms_epsilon", self.config["rms_norm_eps"].as_f64().unwrap_or(1e-6));
        let head_dim = dims("blk.0.attn_q")?[0] / self.heads;
        if self.design == Design::Qwen2 && head_dim * self.heads != table[1] {
            return Err(cannot("llama.cpp's qwen2 needs head_dim to be the hidden size over the number of heads"));
        }
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            self.set_size(file, key, head_dim);
        }
        self.describe_rope(file, head_dim)
    }

    fn describe_rope(&self, file: &mut GgufFile<'_>, head_dim: usize) -> Result<()> {
        let rope = ["rope_scaling", "rope_parameters"].map(|key| &self.config[key]).into_iter().find(|v| v.is_object());
        let rope = rope.unwrap_or(&Value::Null);
        let number = |key: &str| rope[key].as_f64().or(self.config[key].as_f64());
        let required = |key: &str| number(key).ok_or_else(|| cannot(format!("its rope scaling has no {key}")));
        if number("partial_rotary_factor").is_some_and(|share| share != 1.0) {
            return Err(cannot("it sets partial_rotary_factor"));
        }
        let theta = number("rope_theta").unwrap_or(10_000.0);
        self.set_number(file, "rope.freq_base", theta);
        match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
            "default" => {}
            "linear" => {
                file.set(format!("{}.rope.scaling.type", self.architecture()), Meta::Text("linear".into()));
                self.set_number(file, "rope.scaling.factor", required("factor")?);
            }
            // llama.cpp divides each frequency by a number from this tensor.
            "llama3" if self.design == Design::Llama => {
                let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
                let (factor, trained) = (required("factor")?, required("original_max_position_embeddings")?);
                let divisors = (0..head_dim / 2).map(|pair| {
                    let turns = trained * theta.powf(-2.0 * pair as f64 / head_dim as f64) / TAU;
                    let unscaled = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 / (unscaled + (1.0 - unscaled) / factor)) as f32
                });
                let divisors = Tensor::from_iter(divisors, &Device::Cpu)?;
                file.add("rope_freqs.weight".into(), vec![head_dim / 2], GgufType::F32, move || Ok(divisors));
            }
            other => return Err(cannot(format!("its rope type is {other:?}"))),
        }
        Ok(())
    }

    /// The sliding window, if any layer has one.
    fn window(&self) -> Option<usize> {
        let slides = self.is_mistral || self.config["use_sliding_window"] == true;
        let window = self.config.get("sliding_window").map_or(Some(4096), Value::as_u64);
        window.filter(|_| slides).map(|window| window as usize)
    }

    /// Refuses a setting that is given and is none of `accepted`.
    fn require(&self, key: &str, accepted: &[Value]) -> Result<()> {
        match &self.config[key] {
            value if value.is_null() || accepted.contains(value) => Ok(()),
            value => Err(cannot(format!("{key} is {value}, but llama.cpp always uses {}", accepted[0]))),
        }
    }

    fn set_size(&self, file: &mut GgufFile<'_>, key: &str, size: usize) {
        file.set(format!("{}.{key}", self.architecture()), Meta::U32(size.try_into().unwrap_or(u32::MAX)));
    }

    fn set_number(&self, file: &mut GgufFile<'_>, key: &str, number: f64) {
        file.set(format!("{}.{key}", self.architecture()), Meta::F32(number as f32));
    }
}
