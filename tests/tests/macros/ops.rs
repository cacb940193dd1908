//! Annotated code gets the values of candle's ops, and the gradients that candle drops or gets wrong.

use candle_core::{Device, Result, Tensor, Var};
use candle_nn::ops::{self, rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::{rope, rope_i};
use lora_core::prelude::*;
use lora_tests::{assert_close, random, values};

type Op = fn(&Tensor) -> Result<Tensor>;

/// Compares `annotated` with candle's own `plain`: the values directly, the gradient by central differences.
#[track_caller]
fn check(dims: &[usize], plain: Op, annotated: Op) {
    // Entries at least 0.02 apart, so that no step changes which one is a maximum.
    let count: usize = dims.iter().product();
    let order = random(&[count], 0).arg_sort_last_dim(true).unwrap().to_dtype(candle_core::DType::F32).unwrap();
    let x = order.affine(0.02, -0.01 * count as f64).unwrap().reshape(dims).unwrap();

    let expected = plain(&x).unwrap();
    assert_close(&annotated(&x).unwrap(), &expected, 1e-4);
    let var = Var::from_tensor(&x).unwrap();
    let actual = annotated(&var).unwrap();
    assert_close(&actual, &expected, 1e-4);

    let weights = random(expected.dims(), 1);
    let gradients = (actual * &weights).unwrap().sum_all().unwrap().backward().unwrap();
    let slope = |entry: usize| {
        let at = |step: f32| {
            let mut moved = values(&x);
            moved[entry] += step;
            plain(&Tensor::from_vec(moved, dims, &Device::Cpu).unwrap()).unwrap()
        };
        values(&((at(0.005) - at(-0.005)).unwrap() * &weights).unwrap()).iter().sum::<f32>() / 0.01
    };
    let measured = Tensor::from_iter((0..count).map(slope), &Device::Cpu).unwrap().reshape(dims).unwrap();
    assert_close(gradients.get(&var).expect("a gradient"), &measured, 2e-3);
}

macro_rules! cases {
    ($($name:ident($x:ident: $dims:expr) $body:block)*) => {$(
        #[test]
        fn $name() {
            fn plain($x: &Tensor) -> Result<Tensor> $body

            #[replace_layer_fields]
            fn annotated($x: &Tensor) -> Result<Tensor> $body

            check(&$dims, plain, annotated);
        }
    )*};
}

fn table(seed: u64) -> Tensor {
    random(&[3, 2], seed)
}

fn indices() -> Tensor {
    Tensor::new(&[[2u32, 0], [1, 3]], &Device::Cpu).unwrap()
}

cases! {
    softmax_by_its_full_path(x: [2, 5]) { candle_nn::ops::softmax_last_dim(x) }
    softmax_by_its_module(x: [2, 5]) { ops::softmax_last_dim(x) }
    softmax_by_its_import(x: [2, 5]) { softmax_last_dim(x) }
    softmax_inside_vec(x: [2, 5]) { let parts = vec![softmax_last_dim(x)?; 2]; Tensor::cat(&parts, 0) }
    rms_norm_the_op(x: [2, 5]) { rms_norm(x, &random(&[5], 2), 0.1) }
    layer_norm_the_op(x: [2, 5]) { ops::layer_norm(x, &random(&[5], 2), &random(&[5], 3), 0.1) }
    rope_into_a_variable_of_its_name(x: [1, 2, 3, 4]) {
        let mut rope = rope(x, &table(2), &table(3))?;
        rope = rope.neg()?;
        Ok(rope)
    }
    rope_as_a_value(x: [1, 2, 3, 4]) { (if x.rank() == 4 { rope_i } else { rope })(x, &table(2), &table(3)) }
    rope_thd(x: [1, 3, 2, 4]) { candle_nn::rotary_emb::rope_thd(x, &table(2), &table(3)) }
    conv1d_kernel_for_a_batch(kernel: [2, 2, 3]) { random(&[3, 2, 7], 2).conv1d(kernel, 1, 2, 1, 1) }
    conv2d_on_uneven_sides(x: [1, 1, 8, 9]) { x.conv2d(&random(&[2, 1, 3, 3], 2), 0, 2, 1, 1) }
    max_pool(x: [2, 2, 4, 5]) { x.max_pool2d(2) }
    max_pool_with_overlap(x: [1, 2, 5, 6]) { x.max_pool2d_with_stride((3, 2), (2, 1))?.transpose(1, 3) }
    average_pool_that_leaves_a_rest(x: [1, 2, 5, 5]) { x.avg_pool2d(2) }
    average_pool_with_overlap(x: [1, 2, 5, 6]) { x.avg_pool2d_with_stride(3, 2) }
    upsampling_beside_another_use(x: [1, 2, 3]) {
        Tensor::cat(&[x.upsample_nearest1d(6)?, x.sqr()?, x.interpolate1d(7)?], 2)
    }
    upsampling_by_any_factor(x: [1, 2, 3, 4]) {
        (x.upsample_nearest2d(7, 6)? + x.interpolate2d(7, 6)?)?.transpose(1, 3)
    }
    scatter(x: [2, 4]) { x.scatter(&indices(), &x.narrow(1, 0, 2)?.sin()?, 1) }
    scatter_add_with_repeats_and_gaps(x: [2, 2]) {
        random(&[2, 4], 2).scatter_add(&Tensor::new(&[[1, 1], [u32::MAX, 3]], x.device())?, x, 1)
    }
    scatter_add(x: [2, 4]) { x.scatter_add(&indices(), &x.narrow(1, 0, 2)?.sin()?, 1) }
}

#[test]
fn sdpa_runs_on_the_cpu_and_has_a_gradient() {
    fn plain(q: &Tensor) -> Result<Tensor> {
        let (k, v) = (random(&[1, 2, 3, 4], 2), random(&[1, 2, 3, 4], 3));
        ops::softmax(&(q.matmul(&k.t()?)? * 0.5)?, 3)?.matmul(&v)
    }

    #[replace_layer_fields]
    fn annotated(q: &Tensor) -> Result<Tensor> {
        ops::sdpa(q, &random(&[1, 2, 3, 4], 2), &random(&[1, 2, 3, 4], 3), None, false, 0.5, 1.0)
    }

    check(&[1, 2, 3, 4], plain, annotated);
}

#[test]
fn of_equal_maxima_one_gets_the_whole_gradient() {
    #[replace_layer_fields]
    fn pool(x: &Tensor) -> Result<Tensor> {
        x.max_pool2d(2)
    }

    let x = Var::ones((1, 1, 2, 2), candle_core::DType::F32, &Device::Cpu).unwrap();
    assert_eq!(values(pool(&x).unwrap().backward().unwrap().get(&x).unwrap()), [1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn functions_that_only_share_an_ops_name_are_left_alone() {
    use candle_nn::rms_norm;

    fn rope(position: usize, dim: usize, theta: usize) -> usize {
        position + dim + theta
    }

    struct Own;

    #[replace_layer_fields]
    impl Own {
        fn max_pool2d(&self, size: usize) -> usize {
            size * 2
        }

        fn all(&self) -> Result<[usize; 5]> {
            let norm = rms_norm(6, 1e-5, candle_nn::VarBuilder::zeros(candle_core::DType::F32, &Device::Cpu))?;
            let suffix = String::from("!");
            let softmax_last_dim = move |text: &str| text.len() + suffix.len();
            let mut calls = 0;
            let mut rope_i = |a: usize, b: usize, c: usize| calls += a + b + c;
            rope_i(1, 1, 1);
            let twice = softmax_last_dim("a") + softmax_last_dim("b");
            Ok([rope(1, 2, 4), norm.weight().elem_count(), twice, calls, self.max_pool2d(4)])
        }
    }

    assert_eq!(Own.all().unwrap(), [7, 6, 4, 3, 8]);
}
