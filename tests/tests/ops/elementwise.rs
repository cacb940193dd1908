use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{Activation, rotary_emb};
use lora_core::ops::{self, Dropout, LowRank, plain};
use lora_tests::{assert_close, random, values};
use proptest::prelude::*;

use crate::{assert_near, assert_runs_in_bf16, assert_twins, seeded};

type RopeOp = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

/// Rows and their width. Some are large enough to be shared between threads.
fn matrix() -> impl Strategy<Value = Tensor> {
    let sizes = prop_oneof![3 => (1..6usize, 1..80usize), 1 => (60..70usize, 130..160usize)];
    sizes.prop_map(|(rows, width)| (random(&[rows, width], width as u64) * 6.0).unwrap())
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn norms_match_their_twins_and_candle(x in matrix()) {
        let (weight, bias) = (random(&x.dims()[1..], 2), random(&x.dims()[1..], 3));
        assert_near(&ops::rms_norm(&x, &weight, 0.1)?, &candle_nn::ops::rms_norm(&x, &weight, 0.1)?, 1e-5);
        assert_near(&ops::layer_norm(&x, &weight, &bias, 0.1)?, &candle_nn::ops::layer_norm(&x, &weight, &bias, 0.1)?, 1e-5);
        let inputs = [x];
        assert_twins(&inputs, &|t| ops::rms_norm(&t[0], &weight, 0.1), &|t| plain::rms_norm(&t[0], &weight, 0.1));
        assert_twins(
            &inputs,
            &|t| ops::layer_norm(&t[0], &weight, &bias, 0.1),
            &|t| plain::layer_norm(&t[0], &weight, &bias, 0.1),
        );
    }

    #[test]
    fn activations_match_their_twins(x in matrix()) {
        let inputs = [x.clone(), random(x.dims(), 2)];
        for kind in [Activation::Silu, Activation::Gelu, Activation::NewGelu, Activation::Relu, Activation::Mish] {
            assert_twins(&inputs[..1], &|t| ops::activate(&t[0], kind), &|t| plain::activate(&t[0], kind));
            assert_twins(&inputs, &|t| ops::gated(&t[0], &t[1], kind), &|t| plain::gated(&t[0], &t[1], kind));
        }
    }

    #[test]
    fn clamp_matches_its_twin_and_candle(x in matrix()) {
        for [low, high] in [[-0.25, 0.5], [f32::NEG_INFINITY, f32::INFINITY]] {
            assert_close(&ops::clamp(&x, low, high)?, &x.clamp(low, high)?, 0.0);
            assert_twins(std::slice::from_ref(&x), &|t| ops::clamp(&t[0], low, high), &|t| plain::clamp(&t[0], low, high));
        }
    }

    /// Between fused ops, values are computed again rather than kept, and gradients bypass candle.
    #[test]
    fn a_chain_of_kernels_matches_the_chain_of_twins(x in matrix()) {
        let width = x.dim(1)?;
        let (scale, weight) = (random(&[width], 2), (random(&[width, width], 3) * 0.1)?);
        macro_rules! block {
            ($ops:ident, $add:path) => {
                &|t| {
                    let update = LowRank::new(&t[1], &t[2], 0.1);
                    let normed = $ops::rms_norm(&t[0], &scale, 0.1)?;
                    let gate = $ops::lora_linear(&normed, &weight, None, &update)?;
                    let inner = $ops::gated(&gate, &$ops::activate(&normed, Activation::Gelu)?, Activation::Silu)?;
                    $add(&$add(&gate, &gate)?, &$ops::lora_linear(&inner, &weight, None, &update)?)
                }
            };
        }
        let inputs = [x, random(&[3, width], 4), random(&[width, 3], 5)];
        assert_twins(&inputs, block!(ops, ops::add), block!(plain, Tensor::add));
    }

    #[test]
    fn softmax_matches_its_twin_and_candle(x in matrix()) {
        assert_close(&ops::softmax_last_dim(&x)?, &candle_nn::ops::softmax_last_dim(&x)?, 1e-6);
        assert_twins(&[x], &|t| ops::softmax_last_dim(&t[0].t()?), &|t| plain::softmax_last_dim(&t[0].t()?));
    }

    #[test]
    fn dropout_matches_its_twin(x in matrix(), key: u64) {
        let mask = Dropout::new(0.4, key);
        assert_twins(&[x], &|t| ops::dropout(&t[0], mask), &|t| plain::dropout(&t[0], mask));
    }

    #[test]
    fn ropes_match_their_twins_and_candle(
        batch in 1..4usize, outer in 1..6usize, inner in 1..6usize, pairs in 1..20usize, batched: bool,
    ) {
        let x = random(&[batch, outer, inner, 2 * pairs], 1);
        let layouts: [(usize, RopeOp, RopeOp, RopeOp); 3] = [
            (inner, ops::rope, plain::rope, rotary_emb::rope),
            (inner, ops::rope_i, plain::rope_i, rotary_emb::rope_i),
            (outer, ops::rope_thd, plain::rope_thd, rotary_emb::rope_thd),
        ];
        for (length, fused, plain, candle) in layouts {
            let angles = if batched { random(&[batch, length, pairs], 2) } else { random(&[length + 2, pairs], 2) };
            let (cos, sin) = (angles.cos()?, angles.sin()?);
            assert_close(&fused(&x, &cos, &sin)?, &candle(&x, &cos, &sin)?, 1e-6);
            assert_twins(std::slice::from_ref(&x), &|t| fused(&t[0], &cos, &sin), &|t| plain(&t[0], &cos, &sin));
        }
    }
}

#[test]
fn activations_stay_finite_far_from_zero() -> Result<()> {
    let x = Tensor::new(&[-1e4f32, -100., 100., 1e4], &Device::Cpu)?;
    for kind in [Activation::Silu, Activation::Gelu, Activation::NewGelu] {
        assert_close(&ops::activate(&x, kind)?, &x.relu()?, 1e-6);
    }
    Ok(())
}

#[test]
fn dropout_drops_its_share_and_keys_are_independent() -> Result<()> {
    let ones = Tensor::ones(100_000, DType::F32, &Device::Cpu)?;
    let mask = |key| values(&ops::dropout(&ones, Dropout::new(0.25, key)).unwrap());
    let first = mask(0);
    assert_eq!(first, mask(0));
    assert!(first.iter().all(|&value| value == 0.0 || value == 4.0 / 3.0));
    assert!((24_500..25_500).contains(&first.iter().filter(|&&value| value == 0.0).count()));
    for other in [mask(1), mask(1 << 32), first[1..].to_vec()] {
        let both = first.iter().zip(other).filter(|&(&left, right)| left == 0.0 && right == 0.0).count();
        assert!((5_950..6_550).contains(&both), "{both} of 100,000 dropped by both masks");
    }
    assert!(ops::dropout(&ones, Dropout::new(1.0, 0)).unwrap_err().to_string().contains("below 1"));
    Ok(())
}

#[test]
fn half_precision_falls_back_on_the_twins() {
    let inputs = [random(&[3, 16], 1), random(&[16], 2), random(&[16], 3)];
    assert_runs_in_bf16(&inputs, &|t| ops::layer_norm(&t[0], &t[1], &t[2], 1e-5));
    assert_runs_in_bf16(&inputs[..2], &|t| ops::rms_norm(&t[0], &t[1], 1e-5));
    assert_runs_in_bf16(&inputs[..1], &|t| ops::softmax_last_dim(&t[0]));
    assert_runs_in_bf16(&inputs[1..], &|t| ops::gated(&t[0], &t[1], Activation::Silu));
}
