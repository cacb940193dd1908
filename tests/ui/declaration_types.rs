use lora_core::declare::{objective, task};

trait Other<const N: usize> {}
struct Own;

#[task(id = "own")]
impl Other<0> for Own {}

#[objective(id = "own")]
impl Other<1> for Own {}

fn main() {}
