use candle_core::{DType, Device, Tensor};
use lora_core::ops::{self, plain};
use lora_tests::{assert_close, random};
use proptest::prelude::*;

use crate::{assert_runs_in_bf16, assert_twins, seeded};

pub(crate) fn targets(rows: usize, classes: usize) -> Tensor {
    Tensor::from_iter((0..rows).map(|row| ((row * 701 + 3) % classes) as u32), &Device::Cpu).unwrap()
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn cross_entropy_matches_its_twin_and_candle(rows in 1..9usize, classes in 1..1500usize) {
        let (logits, targets) = ((random(&[rows, classes], 1) * 30.0).unwrap(), targets(rows, classes));
        let candle = candle_nn::loss::cross_entropy(&logits, &targets).unwrap();
        assert_close(&ops::cross_entropy(&logits, &targets).unwrap(), &candle, 1e-4);
        assert_twins(&[logits], &|t| ops::cross_entropy(&t[0], &targets), &|t| plain::cross_entropy(&t[0], &targets));
    }

    #[test]
    fn a_divergence_matches_its_twin(rows in 1..9usize, classes in 1..1500usize, is_forward: bool) {
        let [logits, teacher] = [1, 2].map(|seed| (random(&[rows, classes], seed) * 4.0).unwrap());
        let direction = if is_forward { ops::Divergence::Forward } else { ops::Divergence::Reverse };
        assert_twins(
            &[logits],
            &|t| ops::kl_divergence(&t[0], &teacher, direction),
            &|t| plain::kl_divergence(&t[0], &teacher.to_dtype(t[0].dtype())?, direction),
        );
    }

    #[test]
    fn the_fused_head_matches_its_twin(
        (rows, classes) in prop_oneof![(1..9usize, 1..90usize), (510..530usize, 1..40usize), (1..9usize, 3500..4000usize)],
        width in 1..24usize, biased: bool, quantised: bool,
    ) {
        let width = if quantised { 32 } else { width };
        let weight = (random(&[classes, width], 1) * 3.0)?.to_dtype(DType::BF16)?;
        let weight = if quantised { ops::quantize(&weight, ops::Quantization::Q8_0)? } else { weight };
        let (bias, targets) = (biased.then(|| random(&[classes], 2)), targets(rows, classes));
        // Summed rather than averaged, so that the gradients are not too small for the tolerance to notice.
        assert_twins(
            &[random(&[rows, width], 3)],
            &|t| ops::linear_cross_entropy(&t[0], &weight, bias.as_ref(), &targets)? * rows as f64,
            &|t| plain::linear_cross_entropy(&t[0], &weight, bias.as_ref(), &targets)? * rows as f64,
        );
        assert_twins(
            &[random(&[rows, width], 3)],
            &|t| ops::linear_log_probs(&t[0], &weight, bias.as_ref(), &targets),
            &|t| plain::linear_log_probs(&t[0], &weight, bias.as_ref(), &targets),
        );
    }
}

#[test]
fn a_trained_head_gets_its_gradient() {
    let (inputs, targets) = ([random(&[5, 7], 1), random(&[11, 7], 2), random(&[11], 3)], targets(5, 11));
    let fused = |t: &[Tensor]| ops::linear_cross_entropy(&t[0], &t[1], Some(&t[2]), &targets);
    assert_twins(&inputs, &fused, &|t| plain::linear_cross_entropy(&t[0], &t[1], Some(&t[2]), &targets));
    assert_runs_in_bf16(&inputs, &fused);
    let of_candle = |t: &[Tensor]| {
        let all = candle_nn::ops::log_softmax(&t[0].matmul(&t[1].t()?)?.broadcast_add(&t[2])?, 1)?;
        all.gather(&targets.unsqueeze(1)?, 1)?.squeeze(1)
    };
    assert_twins(&inputs, &|t| ops::linear_log_probs(&t[0], &t[1], Some(&t[2]), &targets), &of_candle);
}

#[test]
fn a_target_outside_the_classes_is_an_error() {
    for target in [4i64, -100] {
        let error =
            ops::cross_entropy(&random(&[1, 4], 1), &Tensor::new(&[target], &Device::Cpu).unwrap()).unwrap_err();
        assert!(error.to_string().contains(&format!("target {target} is not one of the 4 classes")), "{error}");
    }
}
