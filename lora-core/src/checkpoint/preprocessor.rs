//! The settings of a checkpoint's image processor.

use std::path::PathBuf;

use candle_core::{Device, Tensor};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::Checkpoint;
use crate::error::{Error, Result};
use crate::network::{Filter, Pixels};

const PREPROCESSOR_FILE: &str = "preprocessor_config.json";
/// transformers 5 saves the same settings in this file, under [`IMAGE_SECTION`].
const PROCESSOR_FILE: &str = "processor_config.json";
const IMAGE_SECTION: &str = "image_processor";

/// A checkpoint's `preprocessor_config.json`, with the steps that all families have.
#[derive(Debug, Clone)]
pub struct Preprocessor {
    path: PathBuf,
    settings: Value,
}

impl Preprocessor {
    /// `None` if the checkpoint has no such settings. `defaults` has those of the family's processor in transformers.
    pub fn read(checkpoint: &Checkpoint, defaults: &Value) -> Result<Option<Self>> {
        let nested = checkpoint.json(PROCESSOR_FILE)?.map(|mut whole| whole.get_mut(IMAGE_SECTION).map(Value::take));
        let (name, settings) = match nested.flatten() {
            Some(settings) => (PROCESSOR_FILE, Some(settings)),
            None => (PREPROCESSOR_FILE, checkpoint.json(PREPROCESSOR_FILE)?),
        };
        let Some((mut settings, path)) = settings.zip(checkpoint.origin(name)?) else { return Ok(None) };
        let stated = settings.as_object_mut().ok_or_else(|| Error::file(&path, "must hold a JSON object"))?;
        stated.retain(|_, value| !value.is_null());
        for (key, default) in defaults.as_object().into_iter().flatten() {
            stated.entry(key).or_insert_with(|| default.clone());
        }
        Ok(Some(Self { path, settings }))
    }

    /// A setting, or `None` if it is absent. Dots in `key` reach into nested objects.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = key.split('.').try_fold(&self.settings, |value, key| value.get(key)).filter(|it| !it.is_null());
        value.map(|value| T::deserialize(value).map_err(|cause| self.error(key, cause))).transpose()
    }

    /// A setting that must be there.
    pub fn setting<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    /// Refuses a step that is switched to anything but `supported`.
    pub fn only(&self, key: &str, supported: bool) -> Result<()> {
        match self.optional::<bool>(key)? {
            Some(stated) if stated != supported => {
                Err(self.error(key, format!("{stated} is not supported; set it to {supported}")))
            }
            _ => Ok(()),
        }
    }

    /// An error that names the file and the setting `key`.
    pub fn error(&self, key: &str, message: impl std::fmt::Display) -> Error {
        Error::file(&self.path, format!("{key:?}: {message}"))
    }

    /// The one that `resample` names.
    pub fn filter(&self) -> Result<Filter> {
        Filter::of_pillow(self.setting("resample")?).ok_or_else(|| self.error("resample", "must be from 0 to 3"))
    }

    /// The mean and the deviation of each channel, on a scale where white is 1.
    pub fn statistics(&self) -> Result<[[f64; 3]; 2]> {
        let (scale, is_on) = (self.optional("rescale_factor")?.unwrap_or(1.0 / 255.0), |key| self.optional(key));
        let white: f64 = 255.0 * if is_on("do_rescale")? == Some(false) { 1.0 } else { scale };
        let each = |key, neutral: f64| match is_on("do_normalize")? {
            Some(false) => Ok([neutral; 3]),
            _ => self.setting(key).map(|all: f64| [all; 3]).or_else(|_| self.setting::<[f64; 3]>(key)),
        };
        let found = [each("image_mean", 0.0)?, each("image_std", 1.0)?].map(|values| values.map(|it| it / white));
        match found[1].iter().all(|deviation| deviation.is_normal()) {
            true => Ok(found),
            false => Err(self.error("image_std", "cannot be 0, and neither can \"rescale_factor\"")),
        }
    }

    /// An image, rescaled and normalised, as f32 `[3, height, width]`.
    pub fn tensor(&self, image: &Pixels, device: &Device) -> Result<Tensor> {
        let ([means, deviations], mut values) = (self.statistics()?, Vec::with_capacity(image.bytes.len()));
        for (channel, (mean, deviation)) in means.into_iter().zip(deviations).enumerate() {
            let levels: [f32; 256] = std::array::from_fn(|byte| ((byte as f64 / 255.0 - mean) / deviation) as f32);
            values.extend(image.bytes[channel..].iter().step_by(3).map(|&byte| levels[usize::from(byte)]));
        }
        Ok(Tensor::from_vec(values, (3, image.height, image.width), device)?)
    }
}

/// The checkpoint's file `name` with these settings of the image processor, unless it has none or they are none.
pub(crate) fn with_image_settings(
    checkpoint: &Checkpoint,
    name: &str,
    settings: &Map<String, Value>,
) -> Result<Option<Vec<u8>>> {
    let is_wanted = [PREPROCESSOR_FILE, PROCESSOR_FILE].contains(&name) && !settings.is_empty();
    let Some(mut whole) = is_wanted.then(|| checkpoint.json(name)).transpose()?.flatten() else { return Ok(None) };
    let section = if name == PROCESSOR_FILE { whole.get_mut(IMAGE_SECTION) } else { Some(&mut whole) };
    let changed = section.and_then(Value::as_object_mut).map(|section| section.extend(settings.clone()));
    Ok(changed.map(|()| format!("{whole:#}\n").into()))
}
