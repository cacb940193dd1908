use lora_core::prelude::*;

struct Linear;
struct RmsNorm;

#[replace_layer_fields]
struct Model {
    query: Linear,
    norm: RmsNorm,
}

fn main() {}
