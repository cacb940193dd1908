use lora_core::declare::{objective, task};

trait TrainingTask {}
trait TrainingObjective {}
struct Own<const N: usize>;

#[task]
impl TrainingTask for Own<0> {}

#[task(id = "Question answering")]
impl TrainingTask for Own<1> {}

#[task(id = "qa", before = ["qa"])]
impl TrainingTask for Own<2> {}

#[task(id = "qa")]
impl<T> TrainingTask for Vec<T> {}

#[objective(id = simpo)]
impl TrainingObjective for Own<3> {}

#[objective(id = "simpo", before = ["dpo"])]
impl TrainingObjective for Own<4> {}

#[objective(id = "simpo")]
impl Own<5> {}

#[objective(id = "simpo")]
fn loss() {}

fn main() {}
