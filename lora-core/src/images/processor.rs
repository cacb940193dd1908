//! The steps that a checkpoint's `preprocessor_config.json` asks for: resize, crop, rescale, normalise.

use std::path::Path;

use candle_core::Tensor;
use serde_json::{Value, json};

use super::augment::Augmentation;
use super::file::ImageFile;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::layers::mix;
use crate::network::{Filter, Model, Pixels};
use crate::parallel;
use crate::terminal::quoted;

const FILE: &str = "preprocessor_config.json";
const MAX_PIXELS: u64 = 250_000_000;
const MAX_SIDE: usize = 8192;
const IMPLEMENTED_STEPS: [&str; 5] = ["do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"];
/// Settings that change the pixels without a `do_` switch.
const UNIMPLEMENTED: [&str; 4] = ["crop_pct", "size_divisor", "rescale_offset", "include_top"];
/// From this size on, ConvNeXT's processor stretches an image instead of cropping it.
const LEAST_STRETCHED_SIDE: usize = 384;

#[derive(Debug, Clone, Copy)]
enum Size {
    Exact { width: usize, height: usize },
    ShortestEdge(usize),
}

#[derive(Debug)]
pub(crate) struct Processor {
    resize: Option<Size>,
    filter: Filter,
    crop: Option<(usize, usize)>,
    /// The width and height that the model takes, where its config says.
    expected: Option<(usize, usize)>,
    /// For each channel, the model's input for each byte.
    levels: Vec<[f32; 256]>,
}

impl Processor {
    pub(crate) fn from_checkpoint(checkpoint: &Checkpoint, takes_any_size: bool) -> Result<Self> {
        let (Some(path), Some(settings)) = (checkpoint.file(FILE)?, checkpoint.json(FILE)?) else {
            return Err(Error::invalid(format!(
                "{} has no {FILE}, so how to prepare images is unknown; copy it from the model that this one is based on",
                checkpoint.name()
            )));
        };
        let processor = spelt_out(settings).and_then(|it| Self::new(&it, checkpoint.config().unwrap_or(&Value::Null)));
        let processor = processor.map_err(|why| Error::file(path, why))?;
        Ok(Self { expected: processor.expected.filter(|_| !takes_any_size), ..processor })
    }

    /// Defaults are those of transformers' `ViTImageProcessor`.
    fn new(settings: &Value, config: &Value) -> Result<Self, String> {
        let refuse = |name: &str| format!("{} = {:.60} is not supported", quoted(name), settings[name].to_string());
        for (name, value) in settings.as_object().ok_or("must hold a JSON object")? {
            let is_step = name.starts_with("do_") && !IMPLEMENTED_STEPS.contains(&name.as_str());
            if (is_step || UNIMPLEMENTED.contains(&name.as_str())) && !matches!(value, Value::Null | Value::Bool(false))
            {
                return Err(refuse(name));
            }
        }
        if let Some(field) = kind_field(settings) {
            // Another processor has other defaults, so it has to spell out every setting.
            let complete = ["do_resize", "size", "resample", "do_normalize", "image_mean", "image_std"];
            let is_vit =
                settings[field].as_str().is_some_and(|kind| kind.starts_with("ViTIm") || kind.starts_with("ViTFe"));
            let is_complete = complete.iter().all(|name| !settings[name].is_null()) && settings["size"].is_object();
            if !is_vit && !is_complete {
                return Err(refuse(field));
            }
        }
        let setting = |name: &str| Some(&settings[name]).filter(|value| !value.is_null());
        let switch =
            |name: &str, default| setting(name).map_or(Some(default), Value::as_bool).ok_or_else(|| refuse(name));
        let size = |name: &str| {
            setting(name).map_or(Some(Size::Exact { width: 224, height: 224 }), Size::read).ok_or_else(|| refuse(name))
        };

        let resize = switch("do_resize", true)?.then(|| size("size")).transpose()?;
        let crop =
            switch("do_center_crop", false)?.then(|| size("crop_size")?.exact().ok_or_else(|| refuse("crop_size")));
        let filter = setting("resample").map_or(Some(2), Value::as_u64).and_then(Filter::of_pillow);
        let filter = filter.ok_or_else(|| refuse("resample"))?;

        let channels = match config["num_channels"].as_u64().unwrap_or(3) {
            channels @ (1 | 3) => channels as usize,
            other => return Err(format!("the model takes {other} channels, but images give 1 or 3")),
        };
        let per_channel = |name: &str| {
            let values = match setting(name) {
                None => Some(vec![0.5; channels]),
                Some(Value::Array(values)) => values.iter().map(Value::as_f64).collect(),
                Some(value) => value.as_f64().map(|value| vec![value; channels]),
            };
            let usable =
                |values: &Vec<f64>| values.len() == channels && (name != "image_std" || !values.contains(&0.0));
            values.filter(usable).ok_or_else(|| refuse(name))
        };
        let factor = setting("rescale_factor").map_or(Some(1.0 / 255.0), Value::as_f64);
        let factor = if switch("do_rescale", true)? { factor.ok_or_else(|| refuse("rescale_factor"))? } else { 1.0 };
        let (means, deviations) = match switch("do_normalize", true)? {
            true => (per_channel("image_mean")?, per_channel("image_std")?),
            false => (vec![0.0; channels], vec![1.0; channels]),
        };
        let levels = means.iter().zip(deviations);
        let levels = levels.map(|(mean, std)| std::array::from_fn(|byte| ((byte as f64 * factor - mean) / std) as f32));
        let expected = Size::read(&config["image_size"]).and_then(Size::exact);
        Ok(Self { resize, filter, crop: crop.transpose()?, expected, levels: levels.collect() })
    }

    /// The image, resized and cropped but still in bytes.
    fn fitted(&self, file: &ImageFile, (augmentation, key): (Augmentation, u64)) -> Result<Pixels> {
        let (image, path) = (file.decoded(&file.bytes()?, MAX_PIXELS)?, &file.path);
        let (width, height, channels) = (image.width, image.height, self.levels.len());
        let bytes =
            if channels == 3 { image.bytes } else { image.bytes.as_chunks().0.iter().copied().map(luma).collect() };
        let mut pixels = augmentation.apply(Pixels { bytes, width, height, channels }, key);
        if augmentation.crop {
            let resized = self.resize.map_or((width, height), |size| size.applied_to(width, height));
            let (width, height) = self.crop.unwrap_or(resized);
            return Ok(pixels.resized(width, height, self.filter));
        }
        if let Some(size) = self.resize {
            let (to_width, to_height) = size.applied_to(width, height);
            if to_width.max(to_height) > 16 * MAX_SIDE || to_width * height > 1 << 28 {
                return Err(Error::file(path, format!("is too narrow to resize ({width} x {height}); remove it")));
            }
            pixels = pixels.resized(to_width, to_height, self.filter);
        }
        if let Some((width, height)) = self.crop {
            pixels = pixels.centre_cropped(width, height);
        }
        match self.expected {
            Some(expected) if expected != (pixels.width, pixels.height) => Err(wrong_size(path, &pixels, expected)),
            _ => Ok(pixels),
        }
    }

    /// A hash of the pixels that the model would see.
    pub(crate) fn digest(&self, file: &ImageFile) -> Result<u64> {
        let mut hash = Fnv::new();
        hash.add_bytes(&self.fitted(file, Default::default())?.bytes);
        Ok(hash.0)
    }

    /// The model's input `[images, channels, height, width]`. `key` fixes the random changes.
    pub(crate) fn batch(
        &self,
        files: &[ImageFile],
        (augmentation, key): (Augmentation, u64),
        model: &Model,
    ) -> Result<Tensor> {
        let numbered = Vec::from_iter(files.iter().zip(0..));
        let images =
            parallel::try_map(&numbered, 1, |&(file, place)| self.fitted(file, (augmentation, mix(!key, place))))?;
        let (width, height) = images.first().map_or((0, 0), |first| (first.width, first.height));
        let mut values = Vec::with_capacity(images.len() * self.levels.len() * height * width);
        for (file, image) in files.iter().zip(&images) {
            if (image.width, image.height) != (width, height) {
                return Err(wrong_size(&file.path, image, (width, height)));
            }
            for (channel, levels) in self.levels.iter().enumerate() {
                let bytes = image.bytes[channel..].iter().step_by(image.channels);
                values.extend(bytes.map(|&byte| levels[usize::from(byte)]));
            }
        }
        let pixels = Tensor::from_vec(values, (images.len(), self.levels.len(), height, width), model.device())?;
        Ok(pixels.to_dtype(model.dtype())?)
    }
}

fn kind_field(settings: &Value) -> Option<&'static str> {
    ["image_processor_type", "feature_extractor_type"].into_iter().find(|field| settings[field].is_string())
}

/// The settings of ConvNeXT's processor, which ResNet has too, as the plain steps that they stand for.
fn spelt_out(mut settings: Value) -> Result<Value, String> {
    let kind = kind_field(&settings).and_then(|field| settings[field].as_str());
    if !kind.is_some_and(|kind| kind.starts_with("ConvNext")) {
        return Ok(settings);
    }
    let defaults = json!({"do_resize": true, "size": LEAST_STRETCHED_SIDE, "crop_pct": 0.875, "resample": 3,
        "do_normalize": true, "image_mean": 0.5, "image_std": 0.5});
    for (name, default) in defaults.as_object().into_iter().flatten() {
        settings[name] = Some(settings[name].take()).filter(|it| !it.is_null()).unwrap_or(default.clone());
    }
    let side = settings["size"].as_u64().or(settings["size"]["shortest_edge"].as_u64());
    let share = settings["crop_pct"].take().as_f64().filter(|share| (0.1..=1.0).contains(share));
    let (side, share) = side.zip(share).ok_or(r#"needs a "size" with a "shortest_edge", and a "crop_pct" up to 1"#)?;
    let square = json!({"height": side, "width": side});
    if side >= LEAST_STRETCHED_SIDE as u64 || settings["do_resize"] == false {
        settings["size"] = square;
    } else {
        settings["size"] = json!({"shortest_edge": (side as f64 / share) as u64});
        (settings["do_center_crop"], settings["crop_size"]) = (true.into(), square);
    }
    Ok(settings)
}

impl Size {
    fn read(value: &Value) -> Option<Self> {
        let side =
            |value: &Value| value.as_u64().map(|side| side as usize).filter(|side| (1..=MAX_SIDE).contains(side));
        let exact = |height, width| Some(Self::Exact { width: side(width)?, height: side(height)? });
        match value {
            Value::Array(pair) if pair.len() == 2 => exact(&pair[0], &pair[1]),
            Value::Object(sides) => match sides.values().filter(|side| !side.is_null()).count() {
                1 => side(&value["shortest_edge"]).map(Self::ShortestEdge),
                2 => exact(&value["height"], &value["width"]),
                _ => None,
            },
            _ => exact(value, value),
        }
    }

    fn exact(self) -> Option<(usize, usize)> {
        match self {
            Self::Exact { width, height } => Some((width, height)),
            Self::ShortestEdge(_) => None,
        }
    }

    fn applied_to(self, width: usize, height: usize) -> (usize, usize) {
        match self {
            Self::Exact { width, height } => (width, height),
            Self::ShortestEdge(edge) if width <= height => (edge, edge * height / width),
            Self::ShortestEdge(edge) => (edge * width / height, edge),
        }
    }
}

/// ITU-R 601 brightness, in Pillow's fixed point.
fn luma([red, green, blue]: [u8; 3]) -> u8 {
    ((u32::from(red) * 19595 + u32::from(green) * 38470 + u32::from(blue) * 7471 + 0x8000) >> 16) as u8
}

fn wrong_size(path: &Path, pixels: &Pixels, (width, height): (usize, usize)) -> Error {
    let found = format!("{} x {}", pixels.width, pixels.height);
    Error::file(
        path,
        format!("is {found} after the steps in {FILE}, but must be {width} x {height}; set \"size\" there"),
    )
}
