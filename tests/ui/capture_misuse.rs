use std::collections::HashMap;

use lora_core::prelude::*;

#[capture]
struct NotAFunction;

#[capture(clone)]
fn unknown_option() {}

#[capture]
const fn constant() {}

#[capture]
async fn awaited() {}

#[capture]
unsafe fn unchecked() {}

#[capture]
fn cannot_be_kept(
    _mutable: &mut u8,
    _object: &dyn ToString,
    _nested: Option<&[&str]>,
    _map: HashMap<&str, u8>,
    #[cfg(all())] _conditional: u8,
) {
}

#[capture]
fn borrowing(text: &str) -> &str {
    text
}

struct Net;

impl Net {
    #[capture]
    fn without_the_impl() -> Self {
        Self
    }
}

#[capture]
impl Net {
    fn unmarked() {}
}

#[capture]
impl Net {
    #[capture]
    fn method(&self) {}
}

#[capture]
impl Default for Net {
    #[capture]
    fn default() -> Self {
        Self
    }
}

fn main() {}
