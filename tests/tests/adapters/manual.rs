//! The manual API, used as a program written for candle-lora uses it.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Conv1dConfig, Conv2dConfig, Linear, Optimizer, SGD, VarBuilder, VarMap};
use lora_core::{
    Conv1dLayerLike, Conv2dLayerLike, EmbeddingLayerLike, LinearLayerLike, Lora, LoraConfig, LoraConv1dConfig,
    LoraConv2dConfig, LoraEmbeddingConfig, LoraLinear, LoraLinearConfig, Merge, MergeError, NewLayers, Saveable,
    SelectedLayersBuilder,
};
use lora_tests::{assert_close, random};

use crate::common::{assert_differs, assert_fails, assert_same, config, ids, linear, seeded};

#[derive(Debug, PartialEq, Eq, Hash)]
enum Key {
    Wide,
    Narrow,
    Sequence,
    Picture,
    Table,
}

fn builder(map: &VarMap) -> VarBuilder<'_> {
    VarBuilder::from_varmap(map, DType::F32, &Device::Cpu)
}

fn convert(vb: &VarBuilder) -> Result<NewLayers<Key>> {
    let (wide, narrow) = (linear(4, 6, "wide"), linear(6, 2, "narrow"));
    let conv1d = candle_nn::conv1d(3, 4, 2, Conv1dConfig { stride: 2, ..Default::default() }, seeded(DType::F32))?;
    let conv2d = candle_nn::conv2d(3, 4, 3, Conv2dConfig { padding: 1, ..Default::default() }, seeded(DType::F32))?;
    let table = candle_nn::embedding(13, 5, seeded(DType::F32))?;
    let selected = SelectedLayersBuilder::default()
        .add_linear_layers(HashMap::from([(Key::Narrow, &narrow as &dyn LinearLayerLike)]), LoraLinearConfig::new(1, 1))
        .add_linear_layers(HashMap::from([(Key::Wide, &wide as _)]), LoraLinearConfig::new(1, 1))
        .add_conv1d_layers(HashMap::from([(Key::Sequence, &conv1d as _)]), LoraConv1dConfig::new(2, 3, 4))
        .add_conv2d_layers(HashMap::from([(Key::Picture, &conv2d as _)]), LoraConv2dConfig::new(3, 4))
        .add_embed_layers(HashMap::from([(Key::Table, &table as _)]), LoraEmbeddingConfig::new(13, 5))
        .build();
    Lora::convert_model(selected, config(), vb)
}

fn outputs(new: &NewLayers<Key>) -> Result<Tensor> {
    let parts = [
        new.linear[&Key::Narrow].forward(&new.linear[&Key::Wide].forward(&random(&[2, 4], 1))?)?,
        new.conv1d[&Key::Sequence].forward(&random(&[2, 3, 6], 2))?,
        new.conv2d[&Key::Picture].forward(&random(&[2, 3, 4, 4], 3))?,
        new.embed[&Key::Table].forward(&ids())?,
    ];
    Tensor::cat(&parts.map(|part| part.flatten_all().unwrap()), 0)
}

fn trained(map: &VarMap) -> Result<NewLayers<Key>> {
    let new = convert(&builder(map).pp("lora"))?;
    let mut optimizer = SGD::new(map.all_vars(), 0.5)?;
    for _ in 0..20 {
        optimizer.backward_step(&outputs(&new)?.sqr()?.mean_all()?)?;
    }
    Ok(new)
}

#[test]
fn layers_of_all_kinds_and_sizes_train_through_the_var_map_and_reload() -> Result<()> {
    let map = VarMap::new();
    let new = trained(&map)?;
    let loss = |new| outputs(new)?.sqr()?.mean_all()?.to_scalar::<f32>();
    let fresh = convert(&builder(&VarMap::new()))?;
    assert!(loss(&new)? < 0.95 * loss(&fresh)?);

    let mut tensors = HashMap::new();
    new.linear.values().for_each(|layer| layer.get_tensors(&mut tensors));
    new.conv1d[&Key::Sequence].get_tensors(&mut tensors);
    new.conv2d[&Key::Picture].get_tensors(&mut tensors);
    new.embed[&Key::Table].get_tensors(&mut tensors);
    linear(1, 1, "plain").get_tensors(&mut tensors);
    assert_eq!((tensors.len(), map.all_vars().len()), (10, 10));
    let shapes = ["a0", "b1", "a2", "b3", "a4"].map(|name| tensors[&format!("lora.{name}.weight")].dims().to_vec());
    assert_eq!(shapes, [vec![2, 4], vec![2, 2], vec![2, 3, 2], vec![4, 2, 1, 1], vec![2, 13]]);

    let reloaded = convert(&VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu).pp("lora"))?;
    assert_same(&outputs(&reloaded)?, &outputs(&new)?);
    assert_same(&outputs(&convert(&builder(&map).pp("lora"))?)?, &outputs(&new)?);
    assert_same(&outputs(&trained(&VarMap::new())?)?, &outputs(&new)?);
    assert_fails(convert(&VarBuilder::from_tensors(HashMap::new(), DType::F32, &Device::Cpu)), &["a0.weight"]);
    Ok(())
}

#[test]
fn merging_adds_the_delta_and_reports_the_wrong_state() -> Result<()> {
    fn round_trip<L: Merge>(layer: &mut L, weight: impl Fn(&L) -> &Tensor) -> lora_core::Result<()> {
        let (base, delta) = (weight(layer).clone(), layer.get_delta_weight()?);
        assert_eq!(layer.unmerge_weights().unwrap_err().left(), Some(MergeError::NotMerged));
        layer.merge_weights()?;
        assert_close(weight(layer), &(&base + &delta)?, 1e-6);
        assert_same(&layer.get_delta_weight()?, &delta);
        assert_eq!(layer.merge_weights().unwrap_err().left(), Some(MergeError::AlreadyMerged));
        layer.unmerge_weights()?;
        assert_same(weight(layer), &base);
        Ok(layer.merge_weights()?)
    }
    let mut new = trained(&VarMap::new())?;
    let unmerged = outputs(&new)?;
    new.linear.values_mut().try_for_each(|layer| round_trip(layer, LinearLayerLike::weight))?;
    new.conv1d.values_mut().try_for_each(|layer| round_trip(layer, Conv1dLayerLike::weight))?;
    new.conv2d.values_mut().try_for_each(|layer| round_trip(layer, Conv2dLayerLike::weight))?;
    new.embed.values_mut().try_for_each(|layer| round_trip(layer, EmbeddingLayerLike::embeddings))?;
    assert_close(&outputs(&new)?, &unmerged, 1e-5);
    assert_eq!((new.conv1d[&Key::Sequence].config().stride, new.embed[&Key::Table].hidden_size()), (2, 5));
    assert_eq!(new.linear[&Key::Wide].shape().dims(), [6, 4]);
    Ok(())
}

#[test]
fn dropout_starts_on_and_the_scale_spares_the_base() -> Result<()> {
    let (base, x, a, b) = (linear(4, 3, "base"), random(&[5, 4], 1), random(&[2, 4], 2), random(&[3, 2], 3));
    let tensors = HashMap::from([("a7.weight".to_owned(), a.clone()), ("b7.weight".to_owned(), b.clone())]);
    let vb = VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu);
    let mut layer = LoraLinear::new(&base, &LoraLinearConfig::new(4, 3), &LoraConfig::new(2, 6.0, Some(0.5)), &vb, 7)?;
    let expected = (base.forward(&x)? + x.matmul(&b.matmul(&a)?.t()?)? * 3.0)?;
    assert_differs(&layer.forward(&x)?, &expected);
    layer.set_training(false);
    let boxed: Box<dyn LinearLayerLike> = Box::new(layer);
    assert_close(&boxed.forward(&x)?, &expected, 1e-5);
    Ok(())
}

/// The input size of the layer that got each id.
fn numbering<K: Eq + Hash>(keys: impl IntoIterator<Item = K>, layers: &[Linear]) -> Result<Vec<usize>> {
    let picked = keys.into_iter().zip(layers.iter().map(|layer| layer as _)).collect();
    let map = VarMap::new();
    let selected = SelectedLayersBuilder::new().add_linear_layers(picked, LoraLinearConfig::new(1, 1)).build();
    Lora::convert_model(selected, config(), &builder(&map))?;
    let vars = map.data().lock().unwrap();
    (0..layers.len()).map(|id| vars[&format!("a{id}.weight")].dim(1)).collect()
}

#[derive(PartialEq, Eq)]
struct Colliding(usize);

impl Hash for Colliding {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

#[test]
fn names_do_not_depend_on_the_hash_maps_order() -> Result<()> {
    let layers = [1, 2, 3, 4].map(|inputs| linear(inputs, 2, "layer"));
    for _ in 0..5 {
        assert_eq!(numbering(["q", "k", "v", "o"], &layers)?, [2, 4, 1, 3]);
        assert_eq!(numbering([256, -1, 3, 2], &layers)?, [2, 4, 3, 1]);
        assert_eq!(numbering([3, 2, 1, 0].map(Colliding), &layers)?, [1, 2, 3, 4]);
    }
    assert_fails(numbering([0, 1].map(Colliding), &[layers[0].clone(), layers[0].clone()]), &["no stable names"]);
    Ok(())
}

#[test]
fn settings_that_cannot_apply_are_refused() {
    let map = VarMap::new();
    let convert =
        |config| LoraLinear::new(&linear(2, 2, "a"), &LoraLinearConfig::new(2, 2), &config, &builder(&map), 0);
    assert_fails(convert(LoraConfig::new(0, 1.0, None)), &["rank 0"]);
    assert_fails(convert(config().targets(["a"])), &["targets", "inject"]);
    assert!(map.all_vars().is_empty());
}
