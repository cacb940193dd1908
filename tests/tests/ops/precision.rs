//! Products in 16-bit integers, against those in f32.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Activation, Conv2d, Conv2dConfig, Linear};
use lora_core::ops::{Attention, Packing, Rope};
use lora_core::prelude::*;
use lora_core::{Adapted, Precision, ops};
use lora_tests::{random, relative_error, values};
use proptest::prelude::*;

use crate::linear::{STORAGES, stored};
use crate::loss::targets;
use crate::{output_and_gradients, seeded};

/// Rounding both operands to 16 bits, in rows of up to 1,024 values, stays well below this.
const BOUND: f32 = 1e-3;

/// The same layer at both precisions, exact first, with one adapter if there is a `config`.
fn twins<L>(layer: Adapted<L>, config: Option<LoraConfig>) -> [Adapted<L>; 2]
where
    Adapted<L>: LoraModel + Clone,
{
    let mut exact = [layer];
    if let Some(config) = config {
        exact.inject(&config.targets(["0"])).unwrap();
        for (seed, var) in (0..).zip(exact.trainable_vars()) {
            var.set(&(var.as_tensor() + random(var.dims(), seed) * 0.1).unwrap()).unwrap();
        }
    }
    let mut fast = exact.clone();
    fast.set_precision(Precision::Fast).unwrap();
    [exact, fast].map(|[layer]| layer)
}

fn linears(weight: &Tensor) -> [Adapted<Linear>; 2] {
    twins(Linear::new(weight.clone(), None).into(), None)
}

/// The error of the output and of the input's gradient.
fn errors<L>(layers: &[L; 2], x: &Tensor, run: impl Fn(&L, &Tensor) -> Result<Tensor>) -> Vec<f32> {
    let [exact, fast] = layers.each_ref().map(|it| output_and_gradients(std::slice::from_ref(x), &|t| run(it, &t[0])));
    fast.iter().zip(&exact).map(|(fast, exact)| relative_error(fast, exact)).collect()
}

fn changed(matrix: &Tensor, change: impl Fn(usize, usize, f32) -> f32) -> Tensor {
    let width = matrix.dim(1).unwrap();
    let values = values(matrix).into_iter().enumerate().map(|(at, value)| change(at / width, at % width, value));
    Tensor::from_vec(values.collect(), matrix.dims(), &Device::Cpu).unwrap()
}

fn width() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 8..70usize, 1 => 1020..1040usize]
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn a_linear_layer_is_rounded_and_no_more(
        rows in 4..20usize, inputs in width(), outputs in width(), storage in 0..STORAGES,
        rank in prop::option::of(prop_oneof![4 => 1..18usize, 1 => Just(70)]), biased: bool, dora: bool,
    ) {
        let inputs = if storage >= 5 { inputs.next_multiple_of(32) } else { inputs };
        let layer = Linear::new(stored(outputs, inputs, storage), biased.then(|| random(&[outputs], 2)));
        let layers = twins(layer.into(), rank.map(|rank| LoraConfig::new(rank, 4.0, None).dora(dora)));
        for error in errors(&layers, &random(&[rows, inputs], 3), Module::forward) {
            prop_assert!(error > 2e-6 && error < BOUND, "{error}");
        }
    }

    #[test]
    fn a_bf16_weight_gives_the_bits_of_its_f32_copy(
        rows in 4..20usize, inputs in width(), outputs in width(), outlier_in in 0..3usize,
    ) {
        // An outlier sends its row or its panel to f32.
        let matrix = |dims: &[usize], seed: u64| {
            let is_outlier = |row, column| outlier_in as u64 == seed && (row, column) == (2, 5);
            changed(&random(dims, seed), |row, column, value| if is_outlier(row, column) { 1e9 } else { value })
        };
        let (weight, x) = (matrix(&[outputs, inputs], 1).to_dtype(DType::BF16)?, [matrix(&[rows, inputs], 2)]);
        let [narrow, wide] = [weight.clone(), weight.to_dtype(DType::F32)?].map(|weight| {
            let [_, fast] = linears(&weight);
            Vec::from_iter(output_and_gradients(&x, &|x| fast.forward(&x[0])).iter().map(values))
        });
        prop_assert_eq!(narrow, wide);
    }

    #[test]
    fn a_head_is_rounded_and_no_more(rows in 4..20usize, classes in prop_oneof![8..90usize, 3500..3600usize], adapted: bool) {
        let head = Linear::new(random(&[classes, 24], 1).to_dtype(DType::BF16)?, None);
        let (heads, targets) = (twins(head.into(), adapted.then(|| LoraConfig::new(3, 4.0, None))), targets(rows, classes));
        let errors = errors(&heads, &random(&[rows, 24], 3), |head, x| head.cross_entropy(x, &targets));
        prop_assert!(errors[0] < BOUND && errors[1] > 2e-6 && errors[1] < BOUND, "{errors:?}");
    }
}

#[test]
fn a_convolution_is_rounded_and_no_more() {
    let layer = Conv2d::new(random(&[6, 5, 3, 3], 1), Some(random(&[6], 2)), Conv2dConfig::default());
    let layers = twins(layer.into(), Some(LoraConfig::new(2, 4.0, None)));
    for error in errors(&layers, &random(&[2, 5, 7, 7], 3), Module::forward) {
        assert!(error > 2e-6 && error < BOUND, "{error}");
    }
}

#[test]
fn equal_values_and_more_rows_than_one_block_do_not_overflow() {
    let layers = linears(&Tensor::full(-3f32, (17, 1024), &Device::Cpu).unwrap());
    let output = layers[1].forward(&Tensor::full(5f32, (5, 1024), &Device::Cpu).unwrap()).unwrap();
    assert!(values(&output).iter().all(|value| (value / (-15.0 * 1024.0) - 1.0).abs() < BOUND));
    let errors = errors(&linears(&random(&[9, 8], 1)), &random(&[2070, 8], 2), Module::forward);
    assert!(errors.iter().all(|&error| error < BOUND), "{errors:?}");
}

#[test]
fn zeros_outliers_and_values_that_are_not_finite_behave_as_in_f32() {
    let odd = |row: usize, column: usize, value: f32| match (row, column) {
        (1, _) => 0.0,
        (2, 5) => 1e9,
        (3, 6) => f32::NAN,
        (4, 7) => f32::INFINITY,
        (5, _) => value * 1e-25,
        (6, _) => value * 1e25,
        _ => value,
    };
    // Where one operand has its outlier the other has zeros, so the result is made of the small values alone.
    let plain = |_, column: usize, value: f32| if column == 5 { 0.0 } else { value };
    let (x, weight) = (random(&[9, 96], 1), random(&[40, 96], 2));
    for (x, weight, axis) in
        [(changed(&x, odd), changed(&weight, plain), 0), (changed(&x, plain), changed(&weight, odd), 1)]
    {
        let [exact, fast] = linears(&weight).map(|layer| layer.forward(&x).unwrap());
        for line in 0..9 {
            let [exact, fast] = [&exact, &fast].map(|output| values(&output.get_on_dim(axis, line).unwrap()));
            let largest = exact.iter().filter(|it| it.is_finite()).fold(0f32, |most, it| most.max(it.abs()));
            for (exact, fast) in exact.into_iter().zip(fast) {
                let agrees =
                    exact == fast || (exact.is_nan() && fast.is_nan()) || (exact - fast).abs() < BOUND * largest;
                assert!(agrees, "line {line} of axis {axis}: {fast} is not {exact}");
            }
        }
    }
}

#[test]
fn many_rows_with_outliers_beside_a_column_with_one_are_each_added_once() {
    // Each outlier meets only zeros in the other operand.
    let x = changed(&random(&[45, 96], 1), |row, column, value| match column {
        5 if row % 3 == 1 => 1e9,
        6 => 0.0,
        _ => value,
    });
    let weight = changed(&random(&[75, 96], 2), |row, column, value| match column {
        5 => 0.0,
        6 if row == 20 => 1e9,
        _ => value,
    });
    for dtype in [DType::F32, DType::BF16] {
        let [exact, fast] = linears(&weight.to_dtype(dtype).unwrap()).map(|layer| layer.forward(&x).unwrap());
        for row in 0..45 {
            let error = relative_error(&fast.get(row).unwrap(), &exact.get(row).unwrap());
            assert!(error < if row % 3 == 1 { 2e-6 } else { BOUND }, "row {row} is off by {error} with {dtype:?}");
        }
    }
}

#[test]
fn a_row_of_decoding_is_exact() {
    let (layers, x) = (linears(&random(&[40, 96], 1)), random(&[1, 96], 2));
    assert_eq!(values(&layers[1].forward(&x).unwrap()), values(&layers[0].forward(&x).unwrap()));
}

#[test]
fn activations_have_their_gradient_whether_or_not_f16_can_keep_their_inputs() {
    let layers = [1, 2].map(|seed| linears(&random(&[700, 32], seed)));
    let twins = [0, 1].map(|precision| [&layers[0][precision], &layers[1][precision]]);
    for scale in [1e-9, 0.2, 1e7] {
        let x = (random(&[50, 32], 3) * scale).unwrap();
        let gated =
            errors(&twins, &x, |[gate, up], x| ops::gated(&gate.forward(x)?, &up.forward(x)?, Activation::Silu));
        let alone = errors(&twins, &x, |[up, _], x| ops::activate(&up.forward(x)?, Activation::Gelu));
        // Far from zero the slope is a step, which a rounded input may put on its other side.
        let bound = if scale > 1.0 { 20.0 * BOUND } else { BOUND };
        assert!(gated.iter().chain(&alone).all(|&error| error < bound), "{scale}: {gated:?}, {alone:?}");
    }
}

/// The output and each input's gradient, exact and then fast.
fn attended(attention: &Attention, packing: &Packing, inputs: &[Tensor; 3]) -> [Vec<Tensor>; 2] {
    [Precision::Exact, Precision::Fast].map(|precision| {
        let attention = attention.clone().precision(precision);
        output_and_gradients(inputs, &|t| attention.forward(&t[0], &t[1], &t[2], packing))
    })
}

proptest! {
    #![proptest_config(seeded(6))]

    #[test]
    fn attention_is_rounded_and_no_more(
        group in 1..3usize, dim in prop::sample::select(&[32usize, 40][..]), causal: bool,
        window in prop::option::of(90..120usize), length in 160..200usize, other in 0..12usize,
    ) {
        let attention = Attention::new(group, 1, dim).window(window.unwrap_or(usize::MAX));
        let attention = if causal { attention.causal().rope(Rope::new(vec![0.3; dim / 2])) } else { attention };
        let inputs = [(group, 0), (1, 1), (1, 2)].map(|(heads, seed)| (random(&[other + length, heads * dim], seed) * 2.0).unwrap());
        let [exact, fast] = attended(&attention, &Packing::new([other, length]), &inputs);
        for error in fast.iter().zip(&exact).map(|(fast, exact)| relative_error(fast, exact)) {
            prop_assert!(error > 2e-6 && error < BOUND, "{error}");
        }
    }
}

#[test]
fn equal_weights_on_equal_values_do_not_overflow() {
    let inputs = [0f32, 1.0, -7.0].map(|value| Tensor::full(value, (128, 32), &Device::Cpu).unwrap());
    let [exact, fast] = attended(&Attention::new(1, 1, 32), &Packing::new([128]), &inputs);
    for part in [0, 3] {
        let error = relative_error(&fast[part], &exact[part]);
        assert!(error > 0.0 && error < BOUND, "{part}: {error}");
    }
}

#[test]
fn attention_that_rounding_would_ruin_has_the_bits_of_f32() {
    // Huge scores, a value that leaves the others too few bits, and inputs that are not finite.
    for (input, odd) in [(0, 1e4), (1, 1e4), (2, 1e9), (0, f32::NAN), (1, f32::INFINITY), (2, f32::NAN)] {
        let inputs = [0, 1, 2].map(|index| {
            changed(
                &random(&[70, 32], index),
                |row, column, value| if (index, row, column) == (input, 40, 3) { odd } else { value },
            )
        });
        let [exact, fast] = attended(&Attention::new(1, 1, 32), &Packing::new([70]), &inputs)
            .map(|results| Vec::from_iter(results.iter().flat_map(values).map(f32::to_bits)));
        assert!(exact == fast, "{odd} in input {input}");
    }
}

#[test]
fn a_gradient_that_is_not_finite_goes_through_attention() -> Result<()> {
    let (x, attention) = (candle_core::Var::from_tensor(&random(&[70, 32], 1))?, Attention::new(1, 1, 32));
    let (constant, weights) =
        (random(&[70, 32], 2), changed(&x, |row, _, value| if row == 9 { f32::NAN } else { value }));
    let output = attention.precision(Precision::Fast).forward(&x, &constant, &constant, &Packing::new([70]))?;
    let gradient = (output * weights)?.sum_all()?.backward()?.remove(&x).unwrap();
    assert!(values(&gradient.get(9)?).iter().all(|value| value.is_nan()));
    assert!(values(&gradient.get(8)?).iter().all(|value| value.is_finite()));
    Ok(())
}
