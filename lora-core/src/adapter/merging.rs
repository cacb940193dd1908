//! Adds adapters to a model's weights as they are read.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::SavedAdapter;
use super::matching::{Matcher, Update};
use crate::config::{TokenPlace, names_layer};
use crate::error::{Error, Result};
use crate::layers::Slot;

/// Builds any candle model with LoRA files added to its weights, each times its strength. It needs no attributes.
///
/// A file may be PEFT's, kohya's, diffusers' or mlx-lm's, and is given as
/// [`load_adapter`](crate::AdapterFiles::load_adapter) takes it. Each sum is taken in f32 and rounded once. Layers that an
/// adapter saves whole, such as a head, take the place of the base's whatever the strength.
///
/// Of a file with parts for a UNet and for text encoders it takes this model's, and a warning names the others.
///
/// ```no_run
/// # fn example(vb: candle_nn::VarBuilder) -> candle_core::Result<()> {
/// let layer = lora_core::with_merged_adapters(vb, &[("style.safetensors", 0.8), ("my-peft-folder", 1.0)], |vb| {
///     candle_nn::linear(320, 320, vb.pp("proj_in"))
/// })?;
/// # Ok(())
/// # }
/// ```
///
/// # Errors
/// If a tensor has no weight of its shape among those that `build` reads. The error lists them.
pub fn with_merged_adapters<M>(
    vb: VarBuilder<'_>,
    adapters: &[(impl AsRef<Path>, f64)],
    build: impl FnOnce(VarBuilder<'_>) -> candle_core::Result<M>,
) -> candle_core::Result<M> {
    let open = |(location, strength): &(_, f64)| match Path::new(AsRef::<Path>::as_ref(location)) {
        location if strength.is_finite() => SavedAdapter::open(location),
        location => Err(Error::file(location, format!("has the strength {strength}; give a finite number"))),
    };
    let saved = adapters.iter().map(open).collect::<Result<Vec<_>>>()?;
    let has = |path: &str| vb.contains_tensor(&format!("{path}.weight"));
    let file = |(saved, (_, strength)): (_, &(_, f64))| {
        Ok(File { saved, matcher: Matcher::new(saved, &has)?, strength: *strength })
    };
    let files = Arc::new(Mutex::new(saved.iter().zip(adapters).map(file).collect::<Result<Vec<_>>>()?));
    let backend = Merging { base: vb.clone(), files: files.clone() };
    let merging = VarBuilder::from_backend(Box::new(backend.clone()), vb.dtype(), vb.device().clone());
    let model = build(if vb.prefix().is_empty() { merging } else { merging.pp(vb.prefix()) })?;
    backend.files().iter().try_for_each(|file| file.matcher.finish().map(drop))?;
    Ok(model)
}

struct File<'a> {
    saved: &'a SavedAdapter,
    matcher: Matcher<'a>,
    strength: f64,
}

#[derive(Clone)]
struct Merging<'a, 'v> {
    base: VarBuilder<'v>,
    files: Arc<Mutex<Vec<File<'a>>>>,
}

impl<'a> Merging<'a, '_> {
    fn files(&self) -> MutexGuard<'_, Vec<File<'a>>> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A tensor's layer, without the builder's prefix and with it, and its slot there.
    fn place<'n>(&self, name: &'n str) -> Option<([&'n str; 2], Slot)> {
        let (path, slot) = match name.rsplit_once('.')? {
            (path, "weight") => (path, Slot::Weight),
            (path, "bias") => (path, Slot::Bias),
            _ => return None,
        };
        Some(([path.strip_prefix(&format!("{}.", self.base.prefix())).unwrap_or(path), path], slot))
    }

    fn merged(
        &self,
        name: &str,
        (dtype, device): (DType, &Device),
        read: impl FnOnce(VarBuilder<'_>) -> candle_core::Result<Tensor>,
    ) -> Result<Tensor> {
        let read = || read(self.base.root().set_device(device.clone()));
        let Some((paths, slot)) = self.place(name) else { return Ok(read()?) };
        let (mut files, mut whole) = (self.files(), None);
        for file in files.iter_mut() {
            if let Some((own, _)) = file.matcher.take(&paths, slot)?
                && whole.replace(own.to_dtype(dtype)?.to_device(device)?).is_some()
            {
                let why = format!("brings its own {name}, as an earlier adapter does; use one of them at a time");
                return Err(Error::file(file.saved.weights_file(), why));
            }
        }
        let base = whole.map_or_else(read, Ok)?;
        let mut sum = Sum { base: &base, changed: None };
        let has = |path: &str| self.base.contains_tensor(&format!("{path}.weight"));
        for file in files.iter_mut() {
            let added = if slot == Slot::Weight {
                file.add_to_weight(&mut sum, &paths, &has)
            } else {
                file.add_to_bias(&mut sum, &paths)
            };
            added.map_err(|error| Error::file(file.saved.weights_file(), error))?;
        }
        Ok(sum.changed.map_or_else(|| Ok(base.clone()), |changed| changed.to_dtype(base.dtype()))?)
    }
}

/// A tensor that is widened only if something is added to it.
struct Sum<'a> {
    base: &'a Tensor,
    changed: Option<Tensor>,
}

impl Sum<'_> {
    fn change(&mut self, change: impl FnOnce(Tensor) -> candle_core::Result<Tensor>) -> Result<()> {
        if !self.base.dtype().is_float() {
            return Err(Error::invalid("cannot be merged into quantised weights; use `load_adapter`"));
        }
        self.changed = Some(change(self.changed.take().map_or_else(|| self.base.to_dtype(DType::F32), Ok)?)?);
        Ok(())
    }
}

impl File<'_> {
    fn add_to_weight(&mut self, sum: &mut Sum<'_>, paths: &[&str], has: &dyn Fn(&str) -> bool) -> Result<()> {
        for update in self.matcher.updates(paths, sum.base.dims(), has)? {
            sum.change(|weight| updated(&weight, &update, self.strength))?;
        }
        let Some((rows, _)) = self.matcher.take(paths, Slot::Tokens)? else { return Ok(()) };
        let is_here = |place: &TokenPlace| !matches!(place, TokenPlace::Layer(name) if !names_layer(name, paths[0]));
        let lists = &self.saved.config.trainable_tokens;
        let ids = lists.iter().find(|(place, _)| is_here(place)).map_or(&[][..], |(_, ids)| ids);
        if ids.iter().any(|&id| sum.base.dims().first().is_none_or(|&count| id as usize >= count)) {
            return Err(Error::invalid(format!("adds tokens that {} has no rows for; use `load_adapter`", paths[0])));
        }
        sum.change(|table| {
            let (ids, rows) = (Tensor::new(ids, table.device())?, rows.to_device(table.device())?);
            table.index_add(&ids, &table.index_select(&ids, 0)?.neg()?, 0)?.index_add(&ids, &rows, 0)
        })
    }

    fn add_to_bias(&mut self, sum: &mut Sum<'_>, paths: &[&str]) -> Result<()> {
        let Some((own, scale)) = self.matcher.take(paths, Slot::BiasOfB)? else { return Ok(()) };
        sum.change(|bias| &bias + (own.to_device(bias.device())? * (scale * self.strength))?)
    }
}

fn updated(weight: &Tensor, update: &Update, strength: f64) -> candle_core::Result<Tensor> {
    let (device, is_transposed) = (weight.device(), update.has_transposed_weight);
    let matrix = if is_transposed { weight.t()? } else { weight.flatten_from(1)? };
    let mut change = (update.b.to_device(device)? * update.scale)?.matmul(&update.a.to_device(device)?)?;
    if let Some(magnitude) = &update.magnitude {
        let turned = (&matrix + change)?;
        let norms = turned.sqr()?.sum_keepdim(1)?.sqrt()?.maximum(1e-12)?;
        change = (turned.broadcast_mul(&(magnitude.to_device(device)?.reshape(norms.shape())? / norms)?)? - &matrix)?;
    }
    let sum = (matrix + (change * strength)?)?;
    if is_transposed { sum.t()?.contiguous() } else { sum.reshape(weight.shape()) }
}

impl SimpleBackend for Merging<'_, '_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        let tensor = self.merged(name, (dtype, device), |base| base.get_with_hints_dtype(&shape, name, init, dtype))?;
        if tensor.dtype().is_float() && *tensor.shape() != shape {
            candle_core::bail!("an adapter's {name} is {:?}, but the model asks for {shape:?}", tensor.shape());
        }
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        Ok(self.merged(name, (dtype, device), |base| base.get_unchecked_dtype(name, dtype))?)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        let is_brought =
            |(paths, slot): ([&str; 2], Slot)| self.files().iter().any(|it| it.matcher.name_of(&paths, slot).is_some());
        self.base.root().contains_tensor(name) || self.place(name).is_some_and(is_brought)
    }
}
