//! Does what `lora train --config FILE` does: `cargo run --release --example run_config -- run.toml`

use lora_core::RunSpec;
use lora_models as _;

fn main() -> lora_core::Result<()> {
    let file = std::env::args_os().nth(1).unwrap_or("run.toml".into());
    let trained = RunSpec::open(file)?.run(|step| println!("step {}: loss {:.4}", step.number(), step.loss()))?;
    println!("{:?} after {} steps", trained.report.ending(), trained.report.steps());
    Ok(())
}
