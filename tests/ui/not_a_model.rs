use candle_nn::Linear;
use lora_core::prelude::*;

struct Forgotten;

#[derive(LoraModel)]
struct Model {
    blocks: Vec<Forgotten>,
    unreplaced: Linear,
}

#[replace_layer_fields]
#[derive(LoraModel)]
struct Locked {
    layer: std::sync::Mutex<Linear>,
}

fn main() {}
