use lora_core::architecture;

struct Net;

#[architecture(id = "net")]
impl Default for Net {
    fn default() -> Self {
        Self
    }
}

fn main() {}
