use candle_core::{Result, Tensor};
use lora_core::prelude::*;

#[shapes(ids = [batch], lables = [batch])]
fn misspelt(ids: &Tensor, labels: &Tensor) -> Result<Tensor> {
    ids + labels
}

#[shapes(x = [1], x = [2])]
fn twice(x: Tensor) -> Result<Tensor> {
    Ok(x)
}

#[shapes]
fn empty() {}

#[shapes(x: [batch])]
fn malformed() {}

#[shapes(x[index] = [batch])]
fn computed_index() {}

#[shapes(x = ["batch", [1]])]
fn not_a_size(x: Tensor) -> Result<Tensor> {
    Ok(x)
}

#[shapes(_n = 1)]
const fn constant(_n: usize) {}

#[shapes(x = [1])]
struct NotAFunction;

fn main() {}
