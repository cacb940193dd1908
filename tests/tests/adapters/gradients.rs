//! `check_gradients` passes what is right, and names what is not.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::Linear;
use lora_core::prelude::*;
use lora_core::{BiasMode, ops};
use lora_tests::{random, values};

use crate::common::*;

#[replace_layer_fields]
#[derive(LoraModel)]
struct Pair {
    early: Linear,
    late: Linear,
}

/// Checks `late(between(early(x)))` with fresh adapters.
fn check(between: impl Fn(&Tensor) -> Result<Tensor>) -> lora_core::Result<lora_core::GradientReport> {
    let mut pair = Pair { early: linear(6, 16, "early").into(), late: linear(16, 4, "late").into() };
    pair.inject(&config())?;
    let x = random(&[8, 6], 1);
    check_gradients(&pair, |pair| pair.late.forward(&between(&pair.early.forward(&x)?)?)?.sqr()?.mean_all())
}

#[track_caller]
fn assert_blames_early(between: impl Fn(&Tensor) -> Result<Tensor>, how: &str) {
    let message = assert_fails(check(between), &["1 of 2 layers", how, "lora_core::ops::softmax_last_dim"]);
    assert!(!message.contains("late:"), "{message}");
}

#[test]
fn a_deep_model_passes_and_is_restored_exactly() -> Result<()> {
    let mut model = Net::load(24, seeded(DType::F32))?;
    model.inject(
        &LoraConfig::new(2, 5.0, Some(0.2)).targets(["embed", "mix", "up", "lm_head"]).bias(BiasMode::LoraOnly),
    )?;
    model.set_training(true);
    let state = |model: &Net| model.trainable_vars().iter().map(|var| values(var)).collect::<Vec<_>>();
    let before = state(&model);
    let report = check_gradients(&model, |model| model.loss(false))?;
    assert_eq!((report.checked().len(), report.unchecked().len()), (27, 0), "{report}");
    assert_eq!(state(&model), before);
    Ok(())
}

#[test]
fn dora_passes_and_its_norms_follow_the_adapter_again() -> Result<()> {
    let config = everywhere().dora(true);
    let (model, twin) = (trained(&config, 1), trained(&config, 1));
    assert_eq!(check_gradients(&model, |model| model.loss(false))?.checked().len(), 10);
    nudge(&model, 2);
    nudge(&twin, 2);
    assert_same(&model.output(), &twin.output());
    Ok(())
}

#[test]
fn right_gradients_pass_through_kinks_too() -> Result<()> {
    assert_eq!(check(|x| x + ops::softmax_last_dim(x)?)?.checked(), ["early", "late"]);
    assert_eq!(check(|x| x.relu())?.checked(), ["early", "late"]);
    assert_eq!(check(|x| x.abs()?.broadcast_sub(&x.max_keepdim(D::Minus1)?))?.checked(), ["early", "late"]);
    Ok(())
}

#[test]
fn a_dropped_gradient_is_named() {
    assert_blames_early(candle_nn::ops::softmax_last_dim, "early: gets no gradient");
}

#[test]
fn an_incomplete_gradient_behind_a_residual_is_named() {
    let weight = Tensor::ones(16, DType::F32, &candle_core::Device::Cpu).unwrap();
    assert_blames_early(|x| x + candle_nn::ops::rms_norm(x, &weight, 1e-5)?, "early: off by");
    assert_blames_early(|x| x + candle_nn::ops::softmax_last_dim(&(x * 3.0)?)?, "early: off by");
}

#[test]
fn a_gradient_that_is_a_tenth_short_is_named() {
    assert_blames_early(|x| (x * 0.9)? + (x.detach() * 0.1)?, "early: off by about 1");
}

#[test]
fn candles_max_pool_is_named() {
    assert_blames_early(|x| x.reshape((8, 1, 4, 4))?.max_pool2d(2)?.flatten_from(1)?.repeat((1, 4)), "early: off by");
}

#[test]
fn a_layer_that_the_loss_never_uses_is_named_unless_it_is_one_expert_of_several() -> Result<()> {
    let (model, x) = (trained(&config().targets(["0.up", "1.up"]), 1), random(&[2, WIDTH], 1));
    let first_alone = check_gradients(&model, |model| model.blocks[0].forward(&x)?.sqr()?.mean_all());
    assert_fails(first_alone, &["1 of 2 layers", "blocks.1.up: the loss never uses it"]);

    let mixture = std::collections::BTreeMap::from([("experts", model.blocks)]);
    let report = check_gradients(&mixture, |it| it["experts"][0].forward(&x)?.sqr()?.mean_all())?;
    assert_eq!((report.checked(), report.unchecked()), (&["experts.0.up".into()][..], &["experts.1.up".into()][..]));
    Ok(())
}

#[test]
fn a_loss_that_cannot_be_checked_says_why_and_restores_the_model() {
    let mut model = net();
    assert_fails(check_gradients(&model, |model| model.loss(false)), &["nothing to train"]);
    model.inject(&config()).unwrap();
    assert_fails(check_gradients(&model, |model| Ok(model.output())), &["[2, 5, 13]", "one number"]);
    assert_fails(check_gradients(&model, |model| model.loss(false)? * f64::NAN), &["the loss is NaN"]);
    assert_fails(check_gradients(&model, |_| net().loss(false)), &["no adapted layer moves the loss"]);
    let mut calls = 0.0;
    let drifting = |model: &Net| {
        calls += 1.0;
        model.loss(false)? + calls
    };
    assert_fails(check_gradients(&model, drifting), &["changes from call to call"]);
    assert_same(&model.output(), &net().output());
}

#[test]
fn a_layer_whose_weight_is_used_directly_is_named() {
    let (block, x) = (trained(&config(), 1).blocks.remove(0), lora_tests::random(&[4, WIDTH], 1));
    let report =
        check_gradients(&block, |block| block.up.forward(&x)?.matmul(&block.down.weight().t()?)?.sqr()?.mean_all());
    assert_fails(report, &["1 of 2 layers", "down: the forward pass reads its weight"]);
}

#[test]
fn a_model_on_qmatmul_passes_and_a_fault_in_it_is_still_named() -> Result<()> {
    use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
    for seed in 0..10u64 {
        let layer = |index: u64| {
            QMatMul::from_qtensor(QTensor::quantize(&(random(&[32, 32], 3 * seed + index) * 0.5)?, GgmlDType::Q8_0)?)
        };
        let (mut layers, x) = ([layer(0)?, layer(1)?, layer(2)?].map(Adapted::from), random(&[4, 32], 99));
        layers.inject(&config())?;
        let through = |layers: &[Adapted<QMatMul>; 3], between: fn(&Tensor) -> Result<Tensor>| {
            layers.iter().try_fold(x.clone(), |x, layer| between(&x.apply(layer)?))?.sum_all()
        };
        assert_eq!(check_gradients(&layers, |layers| through(layers, Tensor::tanh))?.checked().len(), 3);
        assert_fails(check_gradients(&layers, |layers| through(layers, |x| (x + x.detach())?.tanh())), &["3 of 3"]);
    }
    Ok(())
}

#[test]
fn no_agreement_is_reported_past_the_bound() {
    // Sharp bends and kinks leave much room to explain an error away.
    for (sharpness, lost) in [3.0, 30.0, 300.0].into_iter().flat_map(|it| [0.0, 0.05, 0.15].map(|lost| (it, lost))) {
        let between = |x: &Tensor| (((x * (1.0 - lost))? + (x.detach() * lost)?)? * sharpness)?.sin()?.relu();
        let Ok(report) = check(between) else { continue };
        assert!(report.largest_error() <= 0.02, "{report}");
        assert!(lost == 0.0 || report.unchecked() == ["early"], "{sharpness}, {lost}: {report}");
    }
}

#[test]
fn a_convolutions_bad_bias_is_named_as_one_when_it_is_adapted() {
    let mut layer =
        [Adapted::from(candle_nn::Conv1d::new(random(&[4, 2, 3], 1), Some(random(&[3], 2)), Default::default()))];
    assert_fails(layer[0].forward(&random(&[1, 2, 5], 3)), &["a convolution with 4 output channels", "not [3]"]);
    assert_fails(layer.inject(&config().targets(["0"])), &["0: a bias of shape [3]", "conv1d layer's 4 output"]);
}
