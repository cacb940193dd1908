//! A nested model of one's own, written for plain candle, through the whole life of an adapter.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{
    AdamW, Conv1d, Conv1dConfig, Embedding, LayerNorm, Linear, Optimizer, ParamsAdamW, RmsNorm, VarBuilder, VarMap,
};
use lora_core::prelude::*;
use lora_tests::{assert_close, max_difference, random, values};

const VOCAB: usize = 11;
const WIDTH: usize = 8;

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    norm: RmsNorm,
    query: Linear,
    #[lora(rename = "up_proj")]
    up: Linear,
    down: Option<Linear>,
}

#[replace_layer_fields]
impl Block {
    fn new(projects: bool, vb: VarBuilder) -> Result<Self> {
        let query = candle_nn::linear_no_bias(WIDTH, WIDTH, vb.pp("query"))?;
        Ok(Self {
            norm: candle_nn::rms_norm(WIDTH, 1e-5, vb.pp("norm"))?,
            query,
            up: candle_nn::linear(WIDTH, WIDTH, vb.pp("up_proj"))?,
            down: projects.then(|| candle_nn::linear(WIDTH, WIDTH, vb.pp("down"))).transpose()?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let normed = self.norm.forward(x)?;
        let weights = candle_nn::ops::softmax_last_dim(&normed.apply(&self.query)?.matmul(&normed.t()?)?)?;
        let hidden = weights.matmul(&normed)?.apply(&self.up)?.tanh()?;
        x + hidden.apply(&self.down.as_ref())?
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Net {
    embed: Embedding,
    conv: Conv1d,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

#[replace_layer_fields]
impl Net {
    fn new(vb: VarBuilder) -> Result<Self> {
        let padded = Conv1dConfig { padding: 1, ..Default::default() };
        Ok(Net {
            embed: candle_nn::embedding(VOCAB, WIDTH, vb.pp("embed"))?,
            conv: candle_nn::conv1d(WIDTH, WIDTH, 3, padded, vb.pp("conv"))?,
            blocks: (0..2).map(|index| Block::new(index == 0, vb.pp("blocks").pp(index))).collect::<Result<_>>()?,
            norm: candle_nn::layer_norm(WIDTH, 1e-5, vb.pp("norm"))?,
            head: candle_nn::linear(WIDTH, VOCAB, vb.pp("head"))?,
        })
    }

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let mut x = self.conv.forward(&self.embed.forward(ids)?.transpose(1, 2)?)?.transpose(1, 2)?.contiguous()?;
        for block in &self.blocks {
            x = block.forward(&x)?;
        }
        x.apply(&self.norm)?.apply(&self.head)
    }
}

/// A model whose base weights are seeded variables, and so would get gradients unless they are frozen.
fn base() -> (Net, VarMap) {
    let weights = VarMap::new();
    let build = || Net::new(VarBuilder::from_varmap(&weights, DType::F32, &Device::Cpu)).unwrap();
    build();
    let mut named: Vec<_> = weights.data().lock().unwrap().clone().into_iter().collect();
    named.sort_by(|left, right| left.0.cmp(&right.0));
    for (seed, (name, var)) in (0..).zip(named) {
        let centre = if name.ends_with("norm.weight") { 1.0 } else { 0.0 };
        var.set(&random(var.dims(), seed).affine(0.5, centre).unwrap()).unwrap();
    }
    (build(), weights)
}

fn adapted() -> (Net, VarMap) {
    let (mut net, weights) = base();
    let targets = ["embed", "conv", "query", "up_proj", "down", "head"];
    net.inject(&LoraConfig::new(4, 8.0, None).targets(targets).seed(0)).unwrap();
    (net, weights)
}

fn ids() -> Tensor {
    Tensor::new(&[[1u32, 5, 2, 9, 4], [7, 0, 3, 3, 10], [6, 8, 1, 2, 5]], &Device::Cpu).unwrap()
}

fn logits(net: &Net) -> Tensor {
    net.forward(&ids()).unwrap()
}

fn loss(net: &Net) -> Result<Tensor> {
    candle_nn::loss::cross_entropy(&logits(net).flatten_to(1)?, &ids().roll(1, 1)?.flatten_all()?)
}

/// Returns the loss before and after.
fn train(net: &Net, steps: usize) -> (f32, f32) {
    let mut optimiser = AdamW::new(net.trainable_vars(), ParamsAdamW { lr: 0.02, ..Default::default() }).unwrap();
    let before = values(&loss(net).unwrap())[0];
    for _ in 0..steps {
        optimiser.backward_step(&loss(net).unwrap()).unwrap();
    }
    (before, values(&loss(net).unwrap())[0])
}

#[test]
fn a_fresh_adapter_is_in_every_layer_and_changes_nothing() {
    let (net, _) = adapted();
    let expected = [
        "embed",
        "conv",
        "blocks.0.query",
        "blocks.0.up_proj",
        "blocks.0.down",
        "blocks.1.query",
        "blocks.1.up_proj",
        "head",
    ];
    assert_eq!(net.summary().unwrap().layers(), expected);
    assert_close(&logits(&net), &logits(&base().0), 1e-6);
}

#[test]
fn candles_own_adamw_trains_the_adapter_and_nothing_else() {
    let (net, weights) = adapted();
    let gradients = loss(&net).unwrap().backward().unwrap();
    assert!(net.trainable_vars().iter().all(|var| gradients.get(var).is_some()));
    assert!(weights.all_vars().iter().all(|var| gradients.get(var).is_none()));

    let (before, after) = train(&net, 60);
    assert!(before > 2.0 && after < 0.2 * before, "the loss went from {before} to {after}");
}

#[test]
fn check_gradients_passes_every_layer() {
    assert_eq!(check_gradients(&adapted().0, loss).unwrap().checked().len(), 8);
}

#[test]
fn the_steepest_entry_of_each_gradient_matches_a_central_difference() {
    let (net, _) = adapted();
    for (seed, var) in (100..).zip(net.trainable_vars()) {
        var.set(&(random(var.dims(), seed) * 0.3).unwrap()).unwrap();
    }
    let gradients = loss(&net).unwrap().backward().unwrap();
    for (name, var) in net.named_trainable_vars() {
        let (gradient, origin) = (values(gradients.get(&var).unwrap()), values(&var));
        let entry = (0..gradient.len()).max_by(|&a, &b| gradient[a].abs().total_cmp(&gradient[b].abs())).unwrap();
        let loss_at = |step: f32| {
            let mut moved = origin.clone();
            moved[entry] += step;
            var.set(&Tensor::from_vec(moved, var.dims(), &Device::Cpu).unwrap()).unwrap();
            values(&loss(&net).unwrap())[0]
        };
        let (measured, computed) = ((loss_at(0.005) - loss_at(-0.005)) / 0.01, gradient[entry]);
        loss_at(0.0);
        assert!(computed.abs() > 2e-3, "{name}: {computed} is too small to tell anything");
        assert!((measured - computed).abs() < 0.02 * computed.abs() + 1e-4, "{name}: {measured} against {computed}");
    }
}

#[test]
fn a_saved_adapter_loads_merges_and_unmerges() {
    let (net, _) = adapted();
    train(&net, 5);
    let (trained, untrained) = (logits(&net), logits(&base().0));
    assert!(max_difference(&trained, &untrained) > 0.1);
    let folder = tempfile::tempdir().unwrap();
    net.save_adapter(folder.path()).unwrap();

    let (mut loaded, _) = base();
    loaded.load_adapter(folder.path()).unwrap();
    assert_close(&logits(&loaded), &trained, 0.0);

    let weight = loaded.head.weight().clone();
    loaded.merge().unwrap();
    assert!(max_difference(loaded.head.weight(), &weight) > 0.01);
    assert_close(&logits(&loaded), &trained, 1e-4);

    loaded.unmerge().unwrap();
    assert_close(loaded.head.weight(), &weight, 0.0);
    assert_close(&logits(&loaded), &trained, 0.0);
}
