//! Constants that are sent to a device once.

use std::sync::Mutex;

use candle_core::{Device, Result, Tensor};

use crate::ops::mutex::lock;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::ops) enum Resident {
    Mask { causal: bool, window: usize },
    Draws,
}

/// The constant `name` on `device`. It is built if it is missing, or no longer `fits`.
pub(in crate::ops) fn resident(
    name: Resident,
    device: &Device,
    fits: impl Fn(&Tensor) -> bool,
    build: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    static ALL: Mutex<Vec<(Resident, Tensor)>> = Mutex::new(Vec::new());
    let mut all = lock(&ALL);
    let is_it = |(other, tensor): &(Resident, Tensor)| *other == name && tensor.device().same_device(device);
    if let Some((_, tensor)) = all.iter().find(|entry| is_it(entry) && fits(&entry.1)) {
        return Ok(tensor.clone());
    }
    all.retain(|entry| !is_it(entry));
    build().inspect(|tensor| all.push((name, tensor.clone())))
}
