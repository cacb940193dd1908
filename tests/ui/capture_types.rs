use lora_core::prelude::*;

struct Unique;

#[capture]
fn build(width: usize, _handle: Unique) -> usize {
    width
}

fn main() {
    let _ = reinit(&Unique);
}
