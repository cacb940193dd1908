//! Picking layers and converting them together.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use candle_core::{DType, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::{
    LoraConv1d, LoraConv1dConfig, LoraConv2d, LoraConv2dConfig, LoraEmbedding, LoraEmbeddingConfig, LoraLinear,
    LoraLinearConfig,
};
use crate::config::LoraConfig;
use crate::layers::{Conv1dLayerLike, Conv2dLayerLike, EmbeddingLayerLike, LinearLayerLike};

/// The layers to convert, from a [`SelectedLayersBuilder`].
#[derive(Debug)]
pub struct SelectedLayers<'a, K> {
    linear: HashMap<K, (&'a dyn LinearLayerLike, LoraLinearConfig)>,
    conv1d: HashMap<K, (&'a dyn Conv1dLayerLike, LoraConv1dConfig)>,
    conv2d: HashMap<K, (&'a dyn Conv2dLayerLike, LoraConv2dConfig)>,
    embed: HashMap<K, (&'a dyn EmbeddingLayerLike, LoraEmbeddingConfig)>,
}

/// Collects layers under keys of your choice. Each `add` method adds to what earlier calls gave.
#[derive(Debug)]
#[must_use]
pub struct SelectedLayersBuilder<'a, K>(SelectedLayers<'a, K>);

impl<K: Eq + Hash> Default for SelectedLayersBuilder<'_, K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, K: Eq + Hash> SelectedLayersBuilder<'a, K> {
    /// No layers yet.
    pub fn new() -> Self {
        let (linear, conv1d, conv2d, embed) = Default::default();
        Self(SelectedLayers { linear, conv1d, conv2d, embed })
    }

    /// Adds linear layers.
    pub fn add_linear_layers(mut self, layers: HashMap<K, &'a dyn LinearLayerLike>, config: LoraLinearConfig) -> Self {
        self.0.linear.extend(layers.into_iter().map(|(key, layer)| (key, (layer, config.clone()))));
        self
    }

    /// Adds 1-D convolutions.
    pub fn add_conv1d_layers(mut self, layers: HashMap<K, &'a dyn Conv1dLayerLike>, config: LoraConv1dConfig) -> Self {
        self.0.conv1d.extend(layers.into_iter().map(|(key, layer)| (key, (layer, config.clone()))));
        self
    }

    /// Adds 2-D convolutions.
    pub fn add_conv2d_layers(mut self, layers: HashMap<K, &'a dyn Conv2dLayerLike>, config: LoraConv2dConfig) -> Self {
        self.0.conv2d.extend(layers.into_iter().map(|(key, layer)| (key, (layer, config.clone()))));
        self
    }

    /// Adds embeddings.
    pub fn add_embed_layers(
        mut self,
        layers: HashMap<K, &'a dyn EmbeddingLayerLike>,
        config: LoraEmbeddingConfig,
    ) -> Self {
        self.0.embed.extend(layers.into_iter().map(|(key, layer)| (key, (layer, config.clone()))));
        self
    }

    /// The selection, for [`Lora::convert_model`].
    pub fn build(self) -> SelectedLayers<'a, K> {
        self.0
    }
}

/// The converted layers, under the keys that they were selected with.
#[derive(Debug)]
pub struct NewLayers<K> {
    /// The linear layers.
    pub linear: HashMap<K, LoraLinear>,
    /// The 1-D convolutions.
    pub conv1d: HashMap<K, LoraConv1d>,
    /// The 2-D convolutions.
    pub conv2d: HashMap<K, LoraConv2d>,
    /// The embeddings.
    pub embed: HashMap<K, LoraEmbedding>,
}

/// The entry point of the manual API, which is that of the candle-lora crate.
///
/// ```
/// use std::collections::HashMap;
///
/// use candle_core::{DType, Device, Tensor};
/// use candle_nn::{Linear, VarBuilder, VarMap};
/// use lora_core::{LinearLayerLike, Lora, LoraConfig, LoraLinearConfig, SelectedLayersBuilder};
///
/// struct Model {
///     layer: Box<dyn LinearLayerLike>,
/// }
///
/// fn main() -> candle_core::Result<()> {
///     let weight = Tensor::ones((3, 5), DType::F32, &Device::Cpu)?;
///     let mut model = Model { layer: Box::new(Linear::new(weight, None)) };
///
///     let trainable = VarMap::new();
///     let vb = VarBuilder::from_varmap(&trainable, DType::F32, &Device::Cpu);
///     let selected = SelectedLayersBuilder::new()
///         .add_linear_layers(HashMap::from([("layer", &*model.layer)]), LoraLinearConfig::new(5, 3))
///         .build();
///     let converted = Lora::convert_model(selected, LoraConfig::new(2, 4.0, None), &vb)?;
///     for (_, layer) in converted.linear {
///         model.layer = Box::new(layer);
///     }
///
///     let output = model.layer.forward(&Tensor::ones((1, 5), DType::F32, &Device::Cpu)?)?;
///     assert_eq!(output.to_vec2::<f32>()?, [[5.0; 3]]);
///     let mut tensors = HashMap::new();
///     model.layer.get_tensors(&mut tensors);
///     assert_eq!(tensors["a0.weight"].dims(), [2, 5]);
///     Ok(())
/// }
/// ```
///
/// The maths and the layouts are PEFT's, so the scale multiplies the update alone. Sizes are read from each weight. Of a
/// [`LoraConfig`], the settings that pick layers by path are refused. A converted layer keeps its base's weight and bias and not
/// its forward pass, so merge it before you convert it again.
#[derive(Debug)]
pub struct Lora;

impl Lora {
    /// Gives each selected layer an adapter whose tensors come from `vb`.
    ///
    /// Layers are numbered by kind and then by key, so the same selection gets the same tensor names in every run. Each
    /// call counts from 0: give a second one its own prefix with `vb.pp(..)`.
    pub fn convert_model<K: Eq + Hash>(
        selected: SelectedLayers<'_, K>,
        config: LoraConfig,
        vb: &VarBuilder,
    ) -> Result<NewLayers<K>> {
        let mut ids = 0..;
        macro_rules! convert {
            ($kind:ident, $weight:ident, $converted:ident) => {
                (in_stable_order(selected.$kind, |(layer, _)| layer.$weight())?.into_iter().zip(&mut ids))
                    .map(|((key, (layer, sizes)), id)| Ok((key, $converted::new(layer, &sizes, &config, vb, id)?)))
                    .collect::<Result<_>>()?
            };
        }
        Ok(NewLayers {
            linear: convert!(linear, weight, LoraLinear),
            conv1d: convert!(conv1d, weight, LoraConv1d),
            conv2d: convert!(conv2d, weight, LoraConv2d),
            embed: convert!(embed, embeddings, LoraEmbedding),
        })
    }
}

/// What a key feeds to a hasher, which is all that `Hash` lets one see of it. Integers count by value on any platform.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Transcript(Vec<(i128, Vec<u8>)>);

macro_rules! write_integers {
    ($($method:ident: $type:ty),*) => {$(
        fn $method(&mut self, value: $type) {
            self.0.push((value as i128, Vec::new()));
        }
    )*};
}

impl Hasher for Transcript {
    fn write(&mut self, bytes: &[u8]) {
        self.0.push((0, bytes.to_vec()));
    }

    write_integers!(write_u16: u16, write_u32: u32, write_u64: u64, write_usize: usize);
    write_integers!(write_i16: i16, write_i32: i32, write_i64: i64, write_isize: isize);

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

/// Sorts by key. Where a `Hash` does not tell two keys apart, their layers' weights do.
fn in_stable_order<K: Hash, V>(layers: HashMap<K, V>, weight: impl Fn(&V) -> &Tensor) -> Result<Vec<(K, V)>> {
    let transcript = |key: &K| {
        let mut transcript = Transcript::default();
        key.hash(&mut transcript);
        transcript
    };
    let bits = |value: &V| -> Option<Vec<u32>> {
        let values = weight(value).flatten_all().ok()?.to_dtype(DType::F32).ok()?.to_vec1::<f32>().ok()?;
        Some(values.into_iter().map(f32::to_bits).collect())
    };
    let order = |left: &(K, V), right: &(K, V)| {
        transcript(&left.0).cmp(&transcript(&right.0)).then_with(|| bits(&left.1).cmp(&bits(&right.1)))
    };
    let mut layers: Vec<_> = layers.into_iter().collect();
    layers.sort_by(order);
    if layers.windows(2).any(|pair| order(&pair[0], &pair[1]) == Ordering::Equal) {
        bail!(
            "two keys hash alike and their layers have equal weights, so they have no stable names; derive Hash for the key"
        );
    }
    Ok(layers)
}
