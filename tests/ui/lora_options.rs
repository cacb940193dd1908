use lora_core::prelude::*;

#[derive(LoraModel)]
struct Malformed {
    #[lora]
    bare: usize,
    #[lora(renamed = "a")]
    unknown: usize,
    #[lora(rename = a)]
    not_a_string: usize,
    #[lora(rename = "")]
    empty: usize,
    #[lora(rename = "a..b")]
    gap: usize,
    #[lora(skip = true)]
    valued: usize,
    #[lora(flatten, flatten)]
    twice: usize,
    #[lora(bound = "T LoraModel")]
    bad_bound: usize,
}

#[derive(LoraModel)]
#[lora(crate = 1)]
struct BadCrate;

#[derive(LoraModel)]
#[lora(skip)]
enum Misplaced {
    #[lora(layer)]
    Variant(#[lora(crate = lora_core)] usize),
}

#[derive(LoraModel)]
struct Conflicting {
    #[lora(skip, rename = "a")]
    skipped: usize,
    #[lora(rename = "b", flatten)]
    flattened: usize,
    #[lora(layer, nested)]
    both: usize,
    up: usize,
    #[lora(rename = "up")]
    down: usize,
}

#[derive(LoraModel)]
union Either {
    left: u8,
}

// The errors above cause no further ones here.
#[derive(LoraModel)]
struct Outer(Malformed, Conflicting);

#[derive(LoraModel)]
#[lora(conventions = "heads")]
struct Quoted;

fn main() {}
