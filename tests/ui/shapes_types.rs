use candle_core::{Result, Tensor};
use lora_core::prelude::*;

#[shapes(x = [1])]
fn infallible(x: &Tensor) -> usize {
    x.rank()
}

#[shapes(x = batch, n = [batch])]
fn swapped(x: &Tensor, n: usize) -> Result<()> {
    Ok(())
}

#[shapes(x[0] = [batch])]
fn not_a_list(x: &Tensor) -> Result<()> {
    Ok(())
}

fn main() {}
