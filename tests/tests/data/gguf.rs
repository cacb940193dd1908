//! GGUF files, read back with candle. `check_llama_cpp.py` runs them in llama.cpp itself.

use std::fs::File;

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::{Content, Value};
use candle_core::{DType, Device, Tensor};
use candle_nn::{Embedding, Linear};
use lora_core::checkpoint::{Checkpoint, LoadOptions};
use lora_core::export::{GgufLayer, GgufLayout, GgufType, save_gguf, save_gguf_adapter};
use lora_core::prelude::*;
use lora_core::{ArchEntry, Loader, Model};
use lora_tests::{assert_close, random, values};
use serde_json::json;

use crate::support::{Folder, Loaded, assert_mentions};

struct Gguf(Content, File);

impl Gguf {
    fn model(loaded: &Loaded, dtype: GgufType) -> lora_core::Result<Self> {
        save_gguf(&loaded.model, &loaded.checkpoint, loaded.folder.path("a.gguf"), dtype)
            .map(|()| Self::read(loaded, "a.gguf"))
    }

    fn adapter(loaded: &Loaded) -> lora_core::Result<Self> {
        let saved = save_gguf_adapter(&loaded.model, &loaded.checkpoint, loaded.folder.path("b.gguf"), GgufType::F32);
        saved.map(|()| Self::read(loaded, "b.gguf"))
    }

    fn read(loaded: &Loaded, name: &str) -> Self {
        let mut file = File::open(loaded.folder.path(name)).unwrap();
        Self(Content::read(&mut file).unwrap(), file)
    }

    fn tensor(&self, name: &str) -> Tensor {
        self.0.tensor(&mut &self.1, name, &Device::Cpu).unwrap().dequantize(&Device::Cpu).unwrap()
    }

    fn has(&self, name: &str) -> bool {
        self.0.tensor_infos.contains_key(name)
    }

    fn get(&self, key: &str) -> &Value {
        &self.0.metadata[key]
    }
}

fn adapted(folder: Folder, config: LoraConfig) -> Loaded {
    let mut loaded = folder.load();
    loaded.model.inject(&config).unwrap();
    for (var, seed) in loaded.model.trainable_vars().iter().zip(0..) {
        var.set(&(random(var.dims(), seed) * 0.2).unwrap()).unwrap();
    }
    loaded
}

fn config() -> LoraConfig {
    LoraConfig::new(4, 6.0, None)
}

fn stored(loaded: &Loaded, name: &str) -> Tensor {
    loaded.checkpoint.tensor(name).unwrap().to_dtype(DType::F32).unwrap()
}

#[test]
fn llama_has_its_settings_tokenizer_and_interleaved_rows() {
    let loaded = Folder::of("llama3").with_tokenizer("headers").load();
    let gguf = Gguf::model(&loaded, GgufType::F32).unwrap();
    let sizes = [
        ("llama.block_count", 2),
        ("llama.attention.head_count_kv", 2),
        ("llama.attention.key_length", 16),
        ("llama.feed_forward_length", 64),
        ("tokenizer.ggml.bos_token_id", 1),
        ("tokenizer.ggml.eos_token_id", 2),
        ("tokenizer.ggml.eot_token_id", 0),
    ];
    sizes.iter().for_each(|(key, size)| assert_eq!(gguf.get(key).to_u32().unwrap(), *size, "{key}"));
    assert_eq!(gguf.get("llama.rope.freq_base").to_f32().unwrap(), 500.0);
    assert_eq!(gguf.get("tokenizer.ggml.pre").to_string().unwrap(), "llama-bpe");
    assert!(gguf.get("tokenizer.ggml.add_bos_token").to_bool().unwrap());
    assert_mentions(gguf.get("tokenizer.chat_template").to_string().unwrap(), &["<|eot_id|>"]);
    let tokens = gguf.get("tokenizer.ggml.tokens").to_vec().unwrap();
    assert_eq!((tokens.len(), tokens[319].to_string().unwrap().as_str()), (320, "[PAD319]"));
    let divisors = values(&gguf.tensor("rope_freqs.weight"));
    assert_eq!((divisors.len(), divisors[0], divisors[7]), (8, 1.0, 8.0));

    let order =
        Tensor::from_iter((0..32_u32).map(|row| row / 16 * 16 + row % 16 / 2 + row % 2 * 8), &Device::Cpu).unwrap();
    for part in ["weight", "bias"] {
        let keys = stored(&loaded, &format!("model.layers.1.self_attn.k_proj.{part}"));
        assert_close(&gguf.tensor(&format!("blk.1.attn_k.{part}")), &keys.index_select(&order, 0).unwrap(), 0.0);
    }
}

#[test]
fn other_decoders_keep_their_rows_and_gpt2_is_transposed() {
    let qwen = Folder::of("qwen3").load();
    let queries = Gguf::model(&qwen, GgufType::F32).unwrap().tensor("blk.0.attn_q.weight");
    assert_close(&queries, &stored(&qwen, "model.layers.0.self_attn.q_proj.weight"), 0.0);
    let gpt2 = Folder::of("gpt2").load();
    let fused = Gguf::model(&gpt2, GgufType::F16).unwrap().tensor("blk.0.attn_qkv.weight");
    assert_close(&fused, &stored(&gpt2, "h.0.attn.c_attn.weight").t().unwrap(), 0.0);
}

#[test]
fn a_sliding_window_becomes_the_context() {
    let gguf = Gguf::model(&Folder::of("mistral").with_tokenizer("brackets").load(), GgufType::F16).unwrap();
    assert_eq!(gguf.get("llama.context_length").to_u32().unwrap(), 4);
    assert_eq!(gguf.get("tokenizer.ggml.model").to_string().unwrap(), "llama");
}

#[test]
fn matrices_take_the_chosen_type_and_norms_stay_exact() {
    let loaded = Folder::of("llama").load();
    for (dtype, ggml, tolerance) in [(GgufType::F16, GgmlDType::F16, 3e-4), (GgufType::Q8_0, GgmlDType::Q8_0, 3e-3)] {
        let gguf = Gguf::model(&loaded, dtype).unwrap();
        assert_eq!(gguf.0.tensor_infos["blk.0.ffn_down.weight"].ggml_dtype, ggml);
        let weight = stored(&loaded, "model.layers.0.mlp.down_proj.weight");
        assert_close(&gguf.tensor("blk.0.ffn_down.weight"), &weight, tolerance);
        assert_close(&gguf.tensor("output_norm.weight"), &stored(&loaded, "model.norm.weight"), 0.0);
    }
}

/// Works out each update as llama.cpp does, and expects the difference that merging makes.
#[test]
fn an_adapter_with_mixed_ranks_adds_what_merging_adds() {
    let folder = || Folder::of("mistral").with_tokenizer("chatml");
    let mixed = config().targets(["q_proj", "k_proj", "lm_head", "embed_tokens"]).rslora(true);
    let loaded = adapted(folder(), mixed.rank_pattern([("k_proj", 2)]).alpha_pattern([("q_proj", 11.0)]));
    let plain = folder().load();
    let (base, merged) = (Gguf::model(&plain, GgufType::F32).unwrap(), Gguf::model(&loaded, GgufType::F32).unwrap());
    let adapter = Gguf::adapter(&loaded).unwrap();
    assert_eq!(adapter.get("general.type").to_string().unwrap(), "adapter");
    assert_eq!(adapter.0.tensor_infos.len(), 12);
    let alpha = f64::from(adapter.get("adapter.lora.alpha").to_f32().unwrap());
    for (layer, rank) in [("blk.0.attn_q", 4), ("blk.1.attn_k", 2), ("output", 4), ("token_embd", 4)] {
        let name = format!("{layer}.weight");
        let (a, b) = (adapter.tensor(&format!("{name}.lora_a")), adapter.tensor(&format!("{name}.lora_b")));
        assert_eq!(b.dims()[1], rank);
        let product = if layer == "token_embd" { a.matmul(&b.t().unwrap()) } else { b.matmul(&a) };
        let update = (product.unwrap() * (alpha / rank as f64)).unwrap();
        assert!(values(&update).iter().any(|value| value.abs() > 0.01));
        assert_close(&(base.tensor(&name) + update).unwrap(), &merged.tensor(&name), 1e-5);
    }
}

#[test]
fn a_tied_head_is_written_only_once_it_differs() {
    assert!(!Gguf::model(&adapted(Folder::of("llama"), config()), GgufType::F32).unwrap().has("output.weight"));
    let loaded = adapted(Folder::of("llama"), config().targets(["embed_tokens"]));
    let head = Gguf::model(&loaded, GgufType::F32).unwrap().tensor("output.weight");
    assert_close(&head, &stored(&loaded, "model.embed_tokens.weight"), 0.0);
}

#[test]
fn what_gguf_cannot_express_is_refused_with_the_way_round() {
    let adapters = [
        (config().dora(true), "DoRA"),
        (config().lora_bias(true), "bias"),
        (config().modules_to_save(["norm"]), "saved weight"),
        (config().targets(["lm_head"]), "tied"),
    ];
    for (config, cause) in adapters {
        let loaded =
            adapted(Folder::of(if cause == "tied" { "llama" } else { "llama3" }).with_tokenizer("chatml"), config);
        assert_mentions(Gguf::adapter(&loaded).err().unwrap(), &[cause, "leave out `adapter_only`"]);
        assert!(!loaded.folder.path("b.gguf").exists() && Gguf::model(&loaded, GgufType::F16).is_ok());
    }
    let models = [
        (Folder::of("roberta"), "it is a roberta"),
        (Folder::of("llama").set("config.json", "hidden_act", json!("gelu")), "hidden_act"),
        (Folder::of("llama").set("tokenizer.json", "normalizer", json!({"type": "Lowercase"})), "tokenizer.json"),
    ];
    for (folder, cause) in models {
        assert_mentions(Gguf::model(&folder.load(), GgufType::F16).err().unwrap(), &[cause, "lora merge"]);
    }
    assert_mentions(Gguf::adapter(&Folder::of("llama").load()).err().unwrap(), &["no active adapter"]);
}

#[test]
fn settings_are_those_that_the_model_runs_with() {
    let newer = Folder::of("llama").set("config.json", "rope_scaling", json!({})).set(
        "config.json",
        "rope_parameters",
        json!({ "rope_type": "default", "rope_theta": 777.0 }),
    );
    let gguf = Gguf::model(&newer.load(), GgufType::F32).unwrap();
    assert_eq!(gguf.get("llama.rope.freq_base").to_f32().unwrap(), 777.0);

    let stated = Folder::of("llama3").with_tokenizer("headers");
    let unstated =
        Folder::of("llama3").with_tokenizer("headers").set("config.json", "num_key_value_heads", json!(null));
    let [stated, unstated] = [stated, unstated].map(|folder| Gguf::model(&folder.load(), GgufType::F32).unwrap());
    assert_eq!(unstated.get("llama.attention.head_count_kv").to_u32().unwrap(), 2);
    assert_close(&unstated.tensor("blk.1.attn_k.weight"), &stated.tensor("blk.1.attn_k.weight"), 0.0);
}

#[test]
fn an_architecture_of_ones_own_gives_its_layout() {
    /// Builds no blocks, and gives a layout with this many heads, or none for its head.
    #[replace_layer_fields]
    #[derive(Clone, LoraModel)]
    struct Bigram<const HEADS: usize> {
        embed: Embedding,
        lm_head: Linear,
    }

    impl<const HEADS: usize> CausalLm for Bigram<HEADS> {
        fn hidden_states(&self, ids: &Tensor, _: &Pass) -> candle_core::Result<Tensor> {
            ids.apply(&self.embed)
        }

        fn head(&self) -> &lora_core::Adapted<Linear> {
            &self.lm_head
        }

        fn context_len(&self) -> usize {
            16
        }
    }

    #[replace_layer_fields]
    impl<const HEADS: usize> Architecture for Bigram<HEADS> {
        fn detect(_: &Checkpoint) -> bool {
            true
        }

        fn load(loader: &mut Loader) -> lora_core::Result<Model> {
            let layout = GgufLayout::new("bigram").size("context_length", 16).text("pooling", "none");
            let layout = layout.layer("model.embed_tokens", GgufLayer::new("token_embd"));
            loader.gguf(match HEADS {
                0 => layout,
                _ => layout.layer("lm_head", GgufLayer::new("output").interleaved_heads(HEADS)),
            });
            let vb = loader.var_builder();
            let embed = candle_nn::embedding(320, 32, vb.pp("model.embed_tokens"))?;
            loader.causal_lm(Self { embed, lm_head: candle_nn::linear_no_bias(32, 320, vb.pp("lm_head"))? })
        }
    }

    let export = |entry: ArchEntry| {
        let mut loaded = Folder::of("llama3").with_tokenizer("headers").load();
        let kept = ["model.embed_tokens.weight", "lm_head.weight"].map(|name| (name, stored(&loaded, name)));
        candle_core::safetensors::save(&kept.into(), loaded.folder.path("bigram.safetensors")).unwrap();
        loaded.checkpoint = Checkpoint::open(loaded.folder.path("bigram.safetensors")).unwrap();
        loaded.model = entry.load(&loaded.checkpoint, &LoadOptions::default()).unwrap();
        Gguf::model(&loaded, GgufType::F32).map(|gguf| (gguf, stored(&loaded, "lm_head.weight")))
    };
    let (gguf, head) = export(ArchEntry::new::<Bigram<1>>("bigram")).unwrap();
    assert_eq!(gguf.get("general.architecture").to_string().unwrap(), "bigram");
    assert_eq!(
        ["vocab_size", "context_length"].map(|it| gguf.get(&format!("bigram.{it}")).to_u32().unwrap()),
        [320, 16]
    );
    assert_eq!(gguf.get("bigram.pooling").to_string().unwrap(), "none");
    assert_close(&gguf.tensor("output.weight").get(1).unwrap(), &head.get(160).unwrap(), 0.0);
    assert_mentions(export(ArchEntry::new::<Bigram<0>>("bigram")).err().unwrap(), &["no layer like lm_head"]);
    assert_mentions(export(ArchEntry::new::<Bigram<7>>("bigram")).err().unwrap(), &["320 rows", "7 heads"]);
}
