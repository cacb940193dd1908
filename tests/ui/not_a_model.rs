use candle_nn::Linear;
use lora_core::prelude::*;

struct Forgotten;

#[derive(LoraModel)]
struct Model {
    blocks: Vec<Forgotten>,
    unreplaced: Linear,
}

fn main() {}
