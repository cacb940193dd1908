//! `lora doctor`.

use std::process::ExitCode;

use candle_core::{DType, Device};
use clap::Args;
use serde_json::{Value, json};

use super::output::Output;
use super::table_flags::{choice, word};
use crate::error::Result;
use crate::ops::{self, OpCheck, Precision};
use crate::runs::DeviceName;
use crate::terminal::counted;

#[derive(Debug, Args)]
pub(super) struct Flags {
    /// cpu, cuda, cuda:N or metal [default: the CPU, and the GPU that this build has]
    #[arg(long, value_parser = word::<DeviceName>())]
    device: Option<DeviceName>,
    /// The type of the arithmetic [default: f32 and bf16]
    #[arg(long, value_name = "TYPE", value_parser = choice::<DType>())]
    dtype: Option<DType>,
}

pub(super) fn run(flags: &Flags, output: &Output) -> Result<ExitCode> {
    let built = [
        (true, DeviceName::Cpu),
        (cfg!(feature = "cuda"), DeviceName::Cuda(None)),
        (cfg!(feature = "metal"), DeviceName::Metal(None)),
    ];
    let names = flags.device.map_or_else(|| built.iter().filter(|it| it.0).map(|it| it.1).collect(), |name| vec![name]);
    let dtypes = flags.dtype.map_or_else(|| vec![DType::F32, DType::BF16], |dtype| vec![dtype]);
    let mut paths = Vec::new();
    for device in names.into_iter().map(DeviceName::open).collect::<Result<Vec<_>>>()? {
        paths.extend(dtypes.iter().map(|&dtype| (label(&device), dtype, ops::check_ops(&device, dtype))));
    }
    let (instructions, threads, precision) =
        (ops::instructions(), candle_core::utils::get_num_threads(), Precision::fastest());
    let mut text = format!(
        "{} with {instructions} kernels and {}; training defaults to {precision}",
        std::env::consts::ARCH,
        counted(threads, "thread")
    );
    let mut listed = Vec::new();
    for (device, dtype, checks) in &paths {
        let faults =
            Vec::from_iter(checks.iter().filter_map(|check| Some(format!("\n  {}: {}", check.name(), check.fault()?))));
        let (sound, worst) =
            (checks.len() - faults.len(), checks.iter().filter(|it| it.fault().is_none()).filter_map(OpCheck::errors));
        let worst = worst.flatten().fold(0.0, f64::max);
        text += &format!(
            "\n{device}, {}: {sound} of {} operations agree with their reference, within {worst:.0e}",
            dtype.as_str(),
            checks.len()
        );
        text.extend(faults);
        listed.extend(checks.iter().map(|check| describe(device, *dtype, check)));
    }
    let is_sound = listed.iter().all(|check| check["fault"].is_null());
    output.result(text, json!({"ok": is_sound, "instructions": instructions, "threads": threads, "checks": listed}))?;
    Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn label(device: &Device) -> String {
    match device.location() {
        candle_core::DeviceLocation::Cpu => "cpu".to_owned(),
        candle_core::DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
        candle_core::DeviceLocation::Metal { .. } => "metal".to_owned(),
    }
}

fn describe(device: &str, dtype: DType, check: &OpCheck) -> Value {
    let [value, gradient] = [0, 1].map(|which| check.errors().map(|errors| errors[which]));
    json!({"device": device, "dtype": dtype.as_str(), "op": check.name(), "value_error": value, "gradient_error": gradient, "fault": check.fault()})
}
