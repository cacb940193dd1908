//! Adapters as they come from elsewhere.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::Linear;
use lora_core::prelude::*;
use lora_core::{BiasMode, Conventions, Visitor, VisitorMut};
use lora_tests::{assert_close, random};
use serde_json::json;

use crate::common::*;

fn key(name: &str) -> String {
    format!("base_model.model.{name}")
}

fn loaded(source: impl AsRef<std::path::Path>) -> Net {
    let mut model = net();
    model.load_adapter(source).unwrap();
    model
}

#[test]
fn keys_with_the_adapters_name_or_without_the_prefix_load() {
    let model = trained(&everywhere().dora(true).modules_to_save(["norm"]), 1);
    let raw = |name: &str| match name.rsplit_once('.').unwrap() {
        (_, "lora_magnitude_vector") => format!("{name}.default.weight"),
        (module, last) if module.ends_with("norm") => format!("{module}.modules_to_save.default.{last}"),
        (module, "weight") => format!("{module}.default.weight"),
        _ => format!("{name}.default"),
    };
    let bare = |name: &str| name.replace("base_model.model.", "");
    for rename in [&raw as &dyn Fn(&str) -> String, &bare] {
        let folder = saved(&model);
        rename_tensors(&folder, rename);
        assert_same(&loaded(&folder).output(), &model.output());
    }
}

#[test]
fn keys_under_another_prefix_show_the_nearest_layer() {
    let folder = saved(&trained(&config().targets(["2.up"]), 1));
    rename_tensors(&folder, |name| name.replace("blocks", "language_model.blocks"));
    let parts = ["language_model.blocks.2.up.lora_A.weight", "the nearest is blocks.2.up", "2 tensors missing"];
    assert_fails(net().load_adapter(&folder), &parts);
}

#[test]
fn either_file_or_a_lone_weights_file_loads() -> Result<()> {
    let model = trained(&config(), 1);
    let (folder, other) = (saved(&model), saved(&trained(&LoraConfig::new(2, 99.0, None), 2)));
    let renamed = other.path().join("best.safetensors");
    std::fs::copy(folder.path().join(WEIGHTS), &renamed)?;
    for source in [folder.path().join(WEIGHTS), folder.path().join(CONFIG), renamed] {
        assert_same(&loaded(source).output(), &model.output());
    }
    set_config(&folder, "lora_alpha", json!(0));
    assert_same(&loaded(&folder).output(), &net().output());
    Ok(())
}

#[test]
fn half_precision_files_load_as_f32() {
    let model = trained(&everywhere(), 1);
    for (dtype, tolerance) in [(DType::F16, 0.01), (DType::BF16, 0.08)] {
        let folder = saved(&model);
        edit_tensors(&folder, |all| all.values_mut().for_each(|tensor| *tensor = tensor.to_dtype(dtype).unwrap()));
        let loaded = loaded(&folder);
        assert!(loaded.trainable_vars().iter().all(|var| var.dtype() == DType::F32));
        assert_close(&loaded.output(), &model.output(), tolerance);
    }
}

#[test]
fn loading_one_adapter_after_another_leaves_no_trace() -> Result<()> {
    let first = trained(&everywhere().bias(BiasMode::All).modules_to_save(["lm_head", "norm"]), 1);
    let second = trained(&config().targets(["gate"]), 2);
    let mut model = loaded(saved(&first));
    model.merge()?;
    model.load_adapter(saved(&second))?;
    assert_same(&model.output(), &second.output());
    assert_eq!(var_names(&model), var_names(&second));
    Ok(())
}

#[test]
fn a_grown_vocabulary_loads_and_the_tied_head_follows() -> Result<()> {
    let table = Tensor::cat(&[net().embed.embeddings(), &random(&[2, WIDTH], 1)], 0)?;
    let (a, b) = (random(&[2, VOCABULARY + 2], 2), random(&[WIDTH, 2], 3));
    let folder = saved(&trained(&config().targets(["embed"]), 1));
    edit_tensors(&folder, |all| {
        all.insert(key("embed.base_layer.weight"), table.clone());
        all.insert(key("embed.lora_embedding_A"), a.clone());
        all.insert(key("embed.lora_embedding_B"), b.clone());
    });
    let mut model = loaded(&folder);
    let expected = (&table + (b.matmul(&a)? * 2.5)?.t()?)?;
    assert_close(&model.embed.forward(&Tensor::new(&[14u32], table.device())?)?, &expected.narrow(0, 14, 1)?, 1e-5);
    assert_eq!(model.output().dims(), [2, 5, VOCABULARY + 2]);
    assert_eq!(model.lm_head.weight().id(), model.embed.embeddings().id());
    assert_eq!(model.trainable_vars().len(), 2);
    assert_same(&loaded(saved(&model)).output(), &model.output());

    model.merge()?;
    assert_close(model.embed.embeddings(), &expected, 1e-5);
    model.disable_adapters()?;
    assert_same(&model.output(), &net().output());
    Ok(())
}

#[test]
fn a_vocabulary_that_grows_without_its_head_is_refused() {
    let folder = saved(&trained(&config().modules_to_save(["embed"]), 1));
    edit_tensors(&folder, |all| drop(all.insert(key("embed.weight"), random(&[VOCABULARY + 2, WIDTH], 1))));
    assert_fails(net().load_adapter(&folder), &["lm_head", "vocabulary", "13", "15"]);
}

#[test]
fn saved_embeddings_that_equal_the_bases_are_not_kept_twice() {
    let folder = saved(&trained(&config().targets(["embed"]), 1));
    edit_tensors(&folder, |all| drop(all.insert(key("embed.base_layer.weight"), net().embed.embeddings().clone())));
    let model = loaded(&folder);
    assert_eq!(model.embed.embeddings().id(), model.embed.base().embeddings().id());
}

/// Stands for a model whose modules transformers renamed, and whose weights it stores as `[in, out]`.
struct Renamed {
    query: Adapted<Linear>,
    out: Adapted<Linear>,
    head: Adapted<Linear>,
}

impl LoraModel for Renamed {
    fn visit(&self, visitor: &mut Visitor<'_>) -> lora_core::Result<()> {
        visitor.field("layers.0.q_proj", &self.query)?;
        visitor.field("layers.0.o_proj", &self.out)?;
        visitor.field("classifier", &self.head)
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> lora_core::Result<()> {
        visitor.field("layers.0.q_proj", &mut self.query)?;
        visitor.field("layers.0.o_proj", &mut self.out)?;
        visitor.field("classifier", &mut self.head)
    }

    fn conventions(&self) -> Conventions {
        let conventions = Conventions::empty().classifier_head("classifier").alias(|path| Some(old_name(path)));
        conventions.fan_in_fan_out(true).default_targets(["q_proj"]).base_model("org/base").labels(["no", "yes"])
    }
}

fn old_name(path: &str) -> String {
    path.replace("layers.", "encoder.layer.").replace("q_proj", "query").replace("o_proj", "dense")
}

impl Renamed {
    fn new() -> Self {
        Self { query: linear(4, 5, "q").into(), out: linear(5, 3, "o").into(), head: linear(3, 2, "c").into() }
    }

    fn output(&self) -> Tensor {
        self.head.forward(&self.out.forward(&self.query.forward(&random(&[2, 4], 1)).unwrap()).unwrap()).unwrap()
    }
}

#[test]
fn either_spelling_of_a_path_is_taken_and_the_models_own_is_saved() -> Result<()> {
    let mut model = Renamed::new();
    model.inject(&config().targets(["query"]).alpha_pattern([("query", 7.0)]).modules_to_save(["dense"]))?;
    nudge(&model, 1);
    let folder = saved(&model);
    let json = read_config(&folder);
    assert_eq!(json["target_modules"], json!(["layers.0.q_proj"]));
    assert_eq!(json["alpha_pattern"], json!({r"^layers\.0\.q_proj": 7}));
    assert_eq!(json["modules_to_save"], json!(["dense", "classifier", "layers.0.o_proj"]));
    assert_eq!((&json["fan_in_fan_out"], &json["base_model_name_or_path"]), (&json!(true), &json!("org/base")));
    assert_same(&tensors(&folder)[&key("layers.0.o_proj.weight")], &model.out.weight().t()?);
    assert_same(&tensors(&folder)[&key("classifier.weight")], model.head.weight());

    rename_tensors(&folder, old_name);
    set_config(&folder, "target_modules", json!(["query", "absent"]));
    let mut loaded = Renamed::new();
    loaded.load_adapter(&folder)?;
    assert_same(&loaded.output(), &model.output());
    Ok(())
}

#[test]
fn a_classifier_brings_its_head_and_labels() -> Result<()> {
    let mut model = Renamed::new();
    model.head = linear(3, 4, "wider").into();
    assert_eq!(
        model.inject(&config().labels(["a", "b", "c", "d"]).task_type("SEQ_CLS"))?.layers(),
        ["layers.0.q_proj"]
    );
    let folder = saved(&model);
    // Older releases of PEFT saved the head without listing it.
    set_config(&folder, "modules_to_save", json!(null));
    let mut loaded = Renamed::new();
    loaded.load_adapter(&folder)?;
    assert_same(&loaded.output(), &model.output());
    assert_eq!(loaded.adapter_config("default"), model.adapter_config("default"));
    Ok(())
}
