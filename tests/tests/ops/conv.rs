//! candle's convolutions are right going forward, and linear in each argument. So finite differences of them
//! are exact, and can stand in for a twin.

use candle_core::{Result, Tensor};
use candle_nn::{Conv1dConfig, Conv2dConfig};
use lora_core::ops;
use lora_tests::{random, values};
use proptest::prelude::*;

use crate::{Op, assert_near, assert_runs_in_bf16, output_and_gradients, seeded};

fn assert_matches_differences(inputs: &[Tensor], ours: Op<'_>, candle: Op<'_>) -> Result<()> {
    let (results, expected) = (output_and_gradients(inputs, ours), candle(inputs)?);
    assert_near(&results[0], &expected, 1e-5);
    for (index, gradient) in results[1..].iter().enumerate() {
        let direction = random(gradient.dims(), 50);
        let mut moved = inputs.to_vec();
        moved[index] = (&moved[index] + &direction)?;
        let change = ((candle(&moved)? - &expected)? * random(expected.dims(), 99))?.sum_all()?;
        assert_near(&(gradient * direction)?.sum_all()?, &change, 1e-4);
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn conv1d_has_right_gradients(
        batch in 1..4usize, groups in 1..4usize, channels in 1..4usize, filters in 1..4usize, length in 7..14usize,
        kernel in 1..4usize, padding in 0..3usize, stride in 1..4usize, dilation in 1..3usize,
    ) {
        let config = Conv1dConfig { padding, stride, dilation, groups, ..Default::default() };
        let (inputs, outputs) = (groups * channels, groups * filters);
        assert_matches_differences(
            &[random(&[batch, inputs, length], 1), random(&[outputs, channels, kernel], 2), random(&[outputs], 3)],
            &|t| ops::conv1d(&t[0], &t[1], Some(&t[2]), &config),
            &|t| t[0].conv1d(&t[1], padding, stride, dilation, groups)?.broadcast_add(&t[2].reshape(((), 1))?),
        )?;
    }

    #[test]
    fn conv2d_has_right_gradients(
        batch in 1..4usize, groups in 1..3usize, channels in 1..4usize, filters in 1..4usize,
        size in (5..10usize, 5..10usize), kernel in (1..4usize, 1..4usize),
        padding in 0..3usize, stride in 1..4usize, dilation in 1..3usize,
    ) {
        let config = Conv2dConfig { padding, stride, dilation, groups, ..Default::default() };
        let (inputs, outputs) = (groups * channels, groups * filters);
        let weight = random(&[outputs, channels, kernel.0, kernel.1], 2);
        assert_matches_differences(
            &[random(&[batch, inputs, size.0, size.1], 1), weight, random(&[outputs], 3)],
            &|t| ops::conv2d(&t[0], &t[1], Some(&t[2]), &config),
            &|t| t[0].conv2d(&t[1], padding, stride, dilation, groups)?.broadcast_add(&t[2].reshape(((), 1, 1))?),
        )?;
    }
}

#[test]
fn half_precision_works() {
    let inputs = [random(&[2, 3, 8, 9], 1), random(&[4, 3, 3, 3], 2)];
    assert_runs_in_bf16(&inputs, &|t| {
        ops::conv2d(&t[0], &t[1], None, &Conv2dConfig { stride: 2, ..Default::default() })
    });
}

#[test]
fn a_kernel_larger_than_the_input_is_an_error() {
    let result = ops::conv1d(&random(&[1, 1, 2], 1), &random(&[1, 1, 3], 2), None, &Conv1dConfig::default());
    assert!(
        result.map(|output| values(&output)).unwrap_err().to_string().contains("spans 3 does not fit an input of 2")
    );
}
