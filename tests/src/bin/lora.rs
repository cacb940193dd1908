//! The `lora` command, with every architecture of this crate.

use lora_models as _;

fn main() -> std::process::ExitCode {
    lora_core::cli::main()
}
