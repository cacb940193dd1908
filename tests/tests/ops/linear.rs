use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Tensor, Var};
use lora_core::ops::{self, Dropout, LowRank, Quantization, plain};
use lora_tests::{assert_close, random, values};
use proptest::prelude::*;

use crate::{assert_near, assert_runs_in_bf16, assert_twins, seeded};

pub(crate) const STORAGES: usize = 7;

/// One random weight, in each of the ways that it can be stored.
pub(crate) fn stored(outputs: usize, inputs: usize, storage: usize) -> Tensor {
    let weight = random(&[outputs, inputs], 1);
    match storage {
        0 => Ok(weight),
        1 => weight.to_dtype(DType::BF16),
        2 => weight.to_dtype(DType::F16),
        3 => random(&[inputs, outputs], 1).to_dtype(DType::BF16).unwrap().t(),
        4 => random(&[outputs + 2, inputs], 1).narrow(0, 2, outputs),
        5 => ops::quantize(&weight, Quantization::Q8_0),
        _ => ops::quantize(&weight, Quantization::Q4_0),
    }
    .unwrap()
}

fn width() -> impl Strategy<Value = usize> {
    prop_oneof![3 => 1..70usize, 1 => 760..800usize]
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn lora_linear_matches_its_twin(
        rows in prop_oneof![3 => 1..4usize, 3 => 4..30usize, 1 => 96..110usize], inputs in width(), outputs in width(),
        rank in prop_oneof![4 => 1..18usize, 1 => Just(70)], storage in 0..STORAGES, biased: bool, dropped: bool,
    ) {
        let inputs = if storage >= 5 { inputs.next_multiple_of(32) } else { inputs };
        let (weight, bias) = (stored(outputs, inputs, storage), biased.then(|| random(&[outputs], 2)));
        let mask = dropped.then(|| Dropout::new(0.3, 11));
        assert_twins(
            &[random(&[rows, inputs], 3), random(&[rank, inputs], 4), random(&[outputs, rank], 5)],
            &|t| ops::lora_linear(&t[0], &weight, bias.as_ref(), &LowRank::new(&t[1], &t[2], 0.7).dropout(mask)),
            &|t| plain::lora_linear(&t[0], &weight, bias.as_ref(), &LowRank::new(&t[1], &t[2], 0.7).dropout(mask)),
        );
    }

    #[test]
    fn a_trained_linear_matches_its_twin(batch in 1..3usize, rows in 1..12usize, inputs in width(), outputs in width()) {
        assert_twins(
            &[random(&[rows, batch, inputs], 1), random(&[outputs, inputs], 2), random(&[outputs], 3)],
            &|t| ops::linear(&t[0].transpose(0, 1)?, &t[1], Some(&t[2])),
            &|t| plain::linear(&t[0].transpose(0, 1)?, &t[1], Some(&t[2])),
        );
    }

    #[test]
    fn a_zero_update_changes_no_bit(rows in 1..9usize, inputs in width(), outputs in width(), rank in 1..80usize) {
        let (x, weight, bias) = (random(&[rows, inputs], 1), stored(outputs, inputs, 1), random(&[outputs], 2));
        let (a, b) = (random(&[rank, inputs], 3), Tensor::zeros((outputs, rank), DType::F32, &Device::Cpu).unwrap());
        let adapted = ops::lora_linear(&x, &weight, Some(&bias), &LowRank::new(&a, &b, 2.0)).unwrap();
        prop_assert_eq!(values(&adapted), values(&ops::linear(&x, &weight, Some(&bias)).unwrap()));
    }
}

#[test]
fn gradients_sum_over_more_rows_than_one_block() {
    let weight = stored(21, 19, 1);
    assert_twins(
        &[random(&[811, 19], 3), random(&[5, 19], 4), random(&[21, 5], 5)],
        &|t| ops::lora_linear(&t[0], &weight, None, &LowRank::new(&t[1], &t[2], 2.0)),
        &|t| plain::lora_linear(&t[0], &weight, None, &LowRank::new(&t[1], &t[2], 2.0)),
    );
}

#[test]
fn gradients_add_up_over_layers_that_read_one_input_beside_a_residual() {
    let (weight, gain) = (stored(9, 9, 1), random(&[9], 6));
    let inputs = [random(&[7, 9], 3), random(&[2, 9], 4), random(&[9, 2], 5)];
    macro_rules! block {
        ($ops:ident, $add:expr) => {
            &|t| {
                let (x, update) = ($ops::linear(&t[0], &weight, None)?, LowRank::new(&t[1], &t[2], 2.0));
                let normed = $ops::rms_norm(&x, &gain, 1e-5)?;
                let first = $ops::lora_linear(&normed, &weight, None, &update)?;
                // The sum hands one gradient to both of its inputs, so the next layer must not write into that.
                let second = $add(&$ops::linear(&normed, &weight, None)?, &normed)?;
                let third = $ops::lora_linear(&normed, &weight, None, &update)?.sin()?;
                $add(&x, &$add(&$add(&first, &second)?, &(third * $ops::linear(&normed, &weight, None)?)?)?)
            }
        };
    }
    assert_twins(&inputs, block!(ops, ops::add), block!(plain, Tensor::add));
}

#[test]
fn the_scale_multiplies_the_update_alone() -> candle_core::Result<()> {
    let matrix = |rows: &[[f32; 2]; 1]| Tensor::new(rows, &Device::Cpu);
    let (x, weight, a) = (matrix(&[[1., 2.]])?, matrix(&[[3., 4.]])?, matrix(&[[5., 6.]])?);
    let b = Tensor::new(&[[7f32]], &Device::Cpu)?;
    assert_eq!(values(&ops::lora_linear(&x, &weight, None, &LowRank::new(&a, &b, 0.5))?), [11. + 0.5 * 7. * 17.]);
    Ok(())
}

#[test]
fn a_frozen_weight_gets_no_gradient() -> candle_core::Result<()> {
    let (x, weight) = (Var::from_tensor(&random(&[4, 3], 1))?, random(&[2, 3], 2));
    let grads = ops::linear(&x, &weight, None)?.sum_all()?.backward()?;
    assert!(grads.get(&weight).is_none());
    assert_close(grads.get(&x).unwrap(), &weight.sum_keepdim(0)?.broadcast_as((4, 3))?, 1e-6);
    Ok(())
}

#[test]
fn quantised_weights_decode_as_candles_do() -> candle_core::Result<()> {
    let weight = random(&[5, 96], 1);
    for (format, ggml, error) in
        [(Quantization::Q8_0, GgmlDType::Q8_0, 0.005), (Quantization::Q4_0, GgmlDType::Q4_0, 0.13)]
    {
        let decoded = ops::dense(&ops::quantize(&weight, format)?, DType::F32)?;
        assert_close(&decoded, &QTensor::quantize(&weight, ggml)?.dequantize(&Device::Cpu)?, 0.0);
        assert_near(&decoded, &weight, error);
    }
    Ok(())
}

#[test]
fn half_precision_input_runs_under_f32_factors() {
    let (weight, a, b) = (stored(9, 12, 1), random(&[3, 12], 4), random(&[9, 3], 5));
    assert_runs_in_bf16(&[random(&[5, 12], 3)], &|t| {
        ops::lora_linear(&t[0], &weight, None, &LowRank::new(&a, &b, 2.0))
    });
}

#[test]
fn misfitting_sizes_are_errors() {
    let (x, weight) = (random(&[2, 3], 1), random(&[4, 3], 2));
    let message = |result: candle_core::Result<Tensor>| result.unwrap_err().to_string();
    assert!(
        message(ops::linear(&weight.t().unwrap(), &weight, None)).contains("3 inputs was given a tensor of [3, 4]")
    );
    assert!(message(ops::linear(&x, &weight, Some(&random(&[3], 3)))).contains("4 outputs has a bias of [3]"));
    assert!(message(ops::lora_linear(&x, &weight, None, &LowRank::new(&x, &x, 1.0))).contains("do not fit"));
    assert!(message(ops::quantize(&weight, Quantization::Q8_0)).contains("multiple of 32"));
}
