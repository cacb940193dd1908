//! What the tests that cross crates share.

mod manual;

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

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

/// Asserts that no element differs by more than `tolerance`.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f32) {
    let difference = max_difference(actual, expected);
    assert!(difference <= tolerance, "tensors differ by {difference}, more than {tolerance}");
}
