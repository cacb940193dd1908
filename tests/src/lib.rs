//! What the tests that cross crates share.

mod families;
mod manual;

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_nn::var_builder::SimpleBackend;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub use self::families::{model_with_template, templates_in};

/// The path of a committed fixture.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

/// Seeded f32 values, uniform in -1..1.
pub fn random(dims: &[usize], seed: u64) -> Tensor {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let values: Vec<f32> = (0..dims.iter().product()).map(|_| rng.random_range(-1.0..1.0)).collect();
    Tensor::from_vec(values, dims, &Device::Cpu).unwrap()
}

/// A tensor's elements in row-major order.
pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap()
}

/// The largest absolute difference between two tensors of one shape; infinite if either holds a NaN.
#[track_caller]
pub fn max_difference(left: &Tensor, right: &Tensor) -> f32 {
    assert_eq!(left.dims(), right.dims());
    let differences = values(left).into_iter().zip(values(right)).map(|(left, right)| (left - right).abs());
    differences.map(|difference| if difference.is_nan() { f32::INFINITY } else { difference }).fold(0.0, f32::max)
}

/// The norm of the difference, as a share of the norm of `expected`.
pub fn relative_error(actual: &Tensor, expected: &Tensor) -> f32 {
    let norm = |tensor: &Tensor| values(tensor).iter().map(|x| x * x).sum::<f32>().sqrt();
    norm(&(actual - expected).unwrap()) / norm(expected)
}

/// Asserts that no element differs by more than `tolerance`.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f32) {
    let difference = max_difference(actual, expected);
    assert!(difference <= tolerance, "tensors differ by {difference}, more than {tolerance}");
}

/// Seeded weights for any name, since candle's own initial values cannot be seeded.
struct Seeded;

impl SimpleBackend for Seeded {
    fn get(
        &self,
        shape: candle_core::Shape,
        name: &str,
        _: candle_nn::Init,
        dtype: DType,
        _: &Device,
    ) -> Result<Tensor> {
        let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        random(shape.dims(), seed).affine(0.4, if name.ends_with("norm.weight") { 1.0 } else { 0.0 })?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        candle_core::bail!("{name} needs a shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}

/// A builder of seeded weights for any name.
pub fn seeded(dtype: DType) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Seeded), dtype, Device::Cpu)
}
