use lora_core::prelude::*;

#[replace_layer_fields]
trait Layer {}

#[replace_layer_fields("Block")]
fn build() {}

#[replace_layer_fields(Block)]
struct Model;

fn main() {}
