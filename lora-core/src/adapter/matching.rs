//! Finds, for one weight after another, the modules of a file that change it.

use std::collections::{BTreeSet, HashMap, HashSet};

use candle_core::{DType, Tensor};

use super::SavedAdapter;
use super::diffusion::{HasLayer, Rows, other_names};
use super::modules::{Component, Module};
use super::values::{LISTED_FAULTS, list_of_tensors, shown};
use crate::error::{Error, Result};
use crate::layers::Slot;
use crate::model::{nearest, renamed_by_transformers};
use crate::terminal::{counted, warn};

/// The first parts of the paths by which a model is known for a denoiser.
const DENOISER_BLOCKS: [&str; 5] =
    ["down_blocks", "input_blocks", "double_blocks", "transformer_blocks", "joint_blocks"];

/// `scale · b a`, in f32, as a matrix of all the layer's outputs by all else.
pub(super) struct Update {
    pub(super) a: Tensor,
    pub(super) b: Tensor,
    pub(super) scale: f64,
    pub(super) magnitude: Option<Tensor>,
    pub(super) has_transposed_weight: bool,
}

pub(super) struct Matcher<'a> {
    saved: &'a SavedAdapter,
    modules: Vec<Module>,
    by_name: HashMap<String, Vec<usize>>,
    /// The names of the tensors that have found their place.
    used: HashSet<String>,
    misshapen: Vec<(Component, String)>,
    /// The layers that were asked about.
    layers: BTreeSet<String>,
    /// Only SDXL's second text encoder has a projection, and nothing else but its width tells it from the first.
    has_projection: bool,
    text_encoder: Option<Component>,
}

/// The same for kohya's spelling, and for CLIP with and without the prefix that transformers 5 drops.
fn flattened(path: &str) -> String {
    path.replace('.', "_").replacen("text_model_", "", 1)
}

impl<'a> Matcher<'a> {
    pub(super) fn new(saved: &'a SavedAdapter, has: HasLayer<'_>) -> Result<Self> {
        let (modules, mut by_name) = (saved.modules()?, HashMap::<_, Vec<_>>::new());
        for (index, module) in modules.iter().enumerate() {
            by_name.entry(flattened(&module.path)).or_default().push(index);
        }
        let ((used, misshapen, layers, text_encoder), has_projection) = (Default::default(), has("text_projection"));
        Ok(Self { saved, modules, by_name, used, misshapen, layers, has_projection, text_encoder })
    }

    fn named(&self, path: &str) -> impl Iterator<Item = &Module> + use<'_> {
        self.by_name.get(&flattened(path)).into_iter().flatten().map(|&index| &self.modules[index])
    }

    /// The name of a tensor that is no factor, such as a whole weight.
    pub(super) fn name_of(&self, spellings: &[&str], slot: Slot) -> Option<(&String, f64)> {
        let mut modules = spellings.iter().flat_map(|path| self.named(path));
        modules.find_map(|module| Some((module.tensors.get(&slot)?, module.scale)))
    }

    /// That tensor in f32, with its module's scale.
    pub(super) fn take(&mut self, spellings: &[&str], slot: Slot) -> Result<Option<(Tensor, f64)>> {
        let Some((name, scale)) = self.name_of(spellings, slot) else { return Ok(None) };
        let (name, tensor) = (name.clone(), self.saved.read(name)?.to_dtype(DType::F32)?);
        self.used.insert(name);
        Ok(Some((tensor, scale)))
    }

    /// Whether the factors suit a weight of `dims`, and if so where the weight's rows lie in `B`, or `B`'s in them.
    fn place(&self, module: &Module, rows: Rows, dims: &[usize]) -> Option<usize> {
        let (a, given) = (module.dims(Slot::A, &self.saved.tensors), module.dims(Slot::B, &self.saved.tensors)[0]);
        let (outputs, inputs, kernel) = match *dims {
            [inputs, outputs] if module.has_transposed_weight => (outputs, inputs, &[][..]),
            [outputs, inputs, ref kernel @ ..] => (outputs, inputs, kernel),
            _ => return None,
        };
        // A linear layer and a pointwise convolution take each other's updates.
        let is_pointwise = |kernel: &[usize]| kernel.iter().all(|&size| size == 1);
        let in_piece = |piece: usize, own: usize, all: usize| {
            let end = piece * inputs + own;
            (end == all || (end < all && own == inputs)).then_some(piece * inputs)
        };
        let start = match rows {
            Rows::All | Rows::SwappedHalves => (given == outputs).then_some(0),
            Rows::IntoPiece(piece) => in_piece(piece, given, outputs),
            Rows::FromPiece(piece) => in_piece(piece, outputs, given),
        };
        start.filter(|_| a[1] == inputs && (a[2..] == *kernel || (is_pointwise(&a[2..]) && is_pointwise(kernel))))
    }

    /// The updates of the layer with these spellings. A fused layer may have several.
    pub(super) fn updates(&mut self, spellings: &[&str], dims: &[usize], has: HasLayer<'_>) -> Result<Vec<Update>> {
        self.layers.extend(spellings.first().map(|&path| path.to_owned()));
        let own = spellings.iter().flat_map(|&path| [Some(path.to_owned()), renamed_by_transformers(path)]).flatten();
        let others = spellings.iter().flat_map(|path| other_names(path, has));
        let (mut fitting, mut misshapen, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for (name, rows) in own.map(|name| (name, Rows::All)).chain(others).filter(|it| seen.insert(flattened(&it.0))) {
            for module in self.named(&name).filter(|module| module.tensors.contains_key(&Slot::A)) {
                match self.place(module, rows, dims) {
                    Some(start) => fitting.push((module.clone(), rows, start)),
                    None => misshapen.push((module.component, self.misfit(module, dims))),
                }
            }
        }
        self.misshapen.extend(misshapen);
        if self.text_encoder.is_none() {
            let candidates =
                fitting.iter().map(|(module, ..)| module).filter(|module| self.may_be_text_encoder(module));
            self.text_encoder = candidates.map(|module| module.component).min_by_key(|&it| !self.suits_projection(it));
        }
        fitting.retain(|(it, ..)| {
            !matches!(it.component, Component::TextEncoder(_)) || Some(it.component) == self.text_encoder
        });
        if let [(first, ..), (second, ..), ..] = &fitting[..]
            && fitting.iter().any(|(_, rows, _)| !matches!(rows, Rows::IntoPiece(_)))
        {
            let [first, second] = [first, second].map(|module| shown(&module.tensors[&Slot::A]));
            let why = format!("{first} and {second} are for one layer; keep one adapter a file");
            return Err(Error::file(self.saved.tensors.path(), why));
        }
        fitting.iter().map(|(module, rows, start)| self.read(module, *rows, *start, dims)).collect()
    }

    fn suits_projection(&self, component: Component) -> bool {
        component == Component::TextEncoder(1 + u8::from(self.has_projection))
    }

    /// Of two text encoders of one width, the projection decides.
    fn may_be_text_encoder(&self, module: &Module) -> bool {
        let width = |component| {
            let own = self.modules.iter().filter(|other| other.component == component);
            own.map(|other| other.dims(Slot::A, &self.saved.tensors)[1]).min()
        };
        let suited = Component::TextEncoder(1 + u8::from(self.has_projection));
        matches!(module.component, Component::TextEncoder(_))
            && (module.component == suited || width(suited) != width(module.component))
    }

    fn misfit(&self, module: &Module, dims: &[usize]) -> String {
        let [a, b] = [Slot::A, Slot::B].map(|slot| module.dims(slot, &self.saved.tensors));
        format!("{} is {a:?} and its other factor {b:?}, but the weight is {dims:?}", shown(&module.tensors[&Slot::A]))
    }

    fn read(&mut self, module: &Module, rows: Rows, start: usize, dims: &[usize]) -> Result<Update> {
        let mut read = |slot| -> Result<Option<Tensor>> {
            let Some(name) = module.tensors.get(&slot) else { return Ok(None) };
            self.used.insert(name.clone());
            Ok(Some(self.saved.read(name)?.to_dtype(DType::F32)?))
        };
        let mut factor = |slot| -> Result<Tensor> {
            let tensor = read(slot)?.ok_or_else(|| Error::invalid("a factor is missing"))?;
            Ok(if module.has_transposed_factors { tensor.t()?.contiguous()? } else { tensor }.flatten_from(1)?)
        };
        let (a, b, outputs) = (factor(Slot::A)?, factor(Slot::B)?, dims[usize::from(module.has_transposed_weight)]);
        let b = match rows {
            Rows::All => b,
            Rows::IntoPiece(_) => b.pad_with_zeros(0, start, outputs - start - b.dim(0)?)?,
            Rows::FromPiece(_) => b.narrow(0, start, outputs)?.force_contiguous()?,
            Rows::SwappedHalves => b.roll((outputs / 2) as i32, 0)?,
        };
        let (magnitude, has_transposed_weight) = (read(Slot::Magnitude)?, module.has_transposed_weight);
        Ok(Update { a, b, scale: module.scale, magnitude, has_transposed_weight })
    }

    /// Whether a part that found no layer should have. One for another model of the pipeline need not.
    fn is_meant(&self, component: Component) -> bool {
        let is_t5 = |path: &str| flattened(path).starts_with("encoder_block_");
        let has_layer = |is: &dyn Fn(&str) -> bool| self.layers.iter().any(|path| is(path));
        let (is_clip, is_text_to_text) = (has_layer(&|path| path.contains("text_model.")), has_layer(&is_t5));
        let is_denoiser = has_layer(&|path| path.split('.').next().is_some_and(|it| DENOISER_BLOCKS.contains(&it)));
        match component {
            Component::Only => true,
            _ if !(is_clip || is_text_to_text || is_denoiser) => true,
            Component::Denoiser => is_denoiser,
            _ if self.modules.iter().any(|it| it.component == component && is_t5(&it.path)) => is_text_to_text,
            _ => is_clip && self.suits_projection(component),
        }
    }

    /// Fails if a tensor of this model's part has found no layer, and reports the other parts. Returns whether it had one.
    pub(super) fn finish(&self) -> Result<bool> {
        let tensors = |component| {
            let own = self.modules.iter().filter(move |module| module.component == component);
            own.flat_map(|module| module.tensors.values().map(move |name| (module, name)))
        };
        let is_used = |component| tensors(component).any(|(_, name)| self.used.contains(name));
        let all = BTreeSet::from_iter(self.modules.iter().map(|module| module.component));
        let has_part = all.iter().any(|&component| is_used(component));
        let (own, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|&it| if has_part { is_used(it) } else { self.is_meant(it) });

        let misshapen = self.misshapen.iter().filter(|(component, _)| own.contains(component));
        let misshapen = Vec::from_iter(misshapen.map(|(_, fault)| fault.clone()));
        let was_asked: HashSet<_> = self.layers.iter().map(|path| flattened(path)).collect();
        let unused = own.iter().flat_map(|&component| tensors(component)).filter(|(module, name)| {
            !self.used.contains(*name) && (misshapen.is_empty() || !was_asked.contains(&flattened(&module.path)))
        });
        let unused = Vec::from_iter(unused.enumerate().map(|(place, (module, name))| {
            // Searching is slow, so it is done only for the faults that are shown.
            let nearest =
                nearest(&module.path, self.layers.iter().filter(|_| place < LISTED_FAULTS).map(String::as_str));
            format!("{}{}", shown(name), nearest.map(|path| format!(" (the nearest is {path})")).unwrap_or_default())
        }));
        let faults = list_of_tensors("with no layer", &unused) + &list_of_tensors("of the wrong shape", &misshapen);
        if !faults.is_empty() {
            return Err(Error::file(
                self.saved.tensors.path(),
                format!("this adapter does not fit the model:{faults}"),
            ));
        }
        let parts = others.iter().map(|&it| format!("{it} ({})", counted(tensors(it).count(), "tensor")));
        if !others.is_empty() {
            let (file, parts) = (self.saved.tensors.path().display(), Vec::from_iter(parts).join(" and "));
            warn(format_args!("{file}: not used in this model are the parts for {parts}; give the file to those too"));
        }
        Ok(has_part)
    }
}
