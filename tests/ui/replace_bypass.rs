use candle_nn::Linear;
use lora_core::prelude::*;

#[replace_layer_fields]
struct Model {
    query: Linear,
}

fn without_the_adapter(model: &Model) -> &Linear {
    &model.query
}

fn unannotated(query: Linear) -> Model {
    Model { query }
}

#[replace_layer_fields]
impl Model {
    fn wrong_value() -> Self {
        Self { query: "linear" }
    }
}

fn main() {}
