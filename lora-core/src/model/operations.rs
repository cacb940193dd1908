//! What can be done to any [`LoraModel`].

use std::collections::HashSet;

use candle_core::{DType, Var};

use super::visit::{Place, walk};
use super::{LoraModel, Snapshot, Summary};
use crate::config::LoraConfig;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::layers::{Kind, Layer};
use crate::ops::{Packing, Precision};

/// The adapter that `inject` and `load_adapter` work on. PEFT calls it the same.
pub(crate) const DEFAULT_ADAPTER: &str = "default";

/// Adding, training, switching and merging adapters. Every [`LoraModel`] has these methods.
///
/// A call that fails leaves the model as it was, and none copies or writes into the base weights.
pub trait LoraOps: LoraModel {
    /// Adds a fresh adapter named `default` and switches to it. The model's output is the base's until it is trained.
    ///
    /// Fails if a target matches no layer, listing those that there are, or if the model has that adapter already.
    fn inject(&mut self, config: &LoraConfig) -> Result<Summary> {
        edit(self, |snapshot| {
            snapshot.add_fresh(DEFAULT_ADAPTER, config)?;
            snapshot.activate(&[(DEFAULT_ADAPTER, 1.0)])?;
            Ok(Summary::of(snapshot))
        })
    }

    /// Describes the active adapters.
    fn summary(&self) -> Result<Summary> {
        Ok(Summary::of(&Snapshot::of(self)?))
    }

    /// The f32 variables of the active adapters, for an optimiser.
    fn trainable_vars(&self) -> Vec<Var> {
        self.named_trainable_vars().into_iter().map(|(_, var)| var).collect()
    }

    /// The same variables in the same stable order, under PEFT's names: `blocks.0.up.lora_A.weight`.
    ///
    /// Where several adapters are active in one layer, each name ends in `@` and its adapter's.
    fn named_trainable_vars(&self) -> Vec<(String, Var)> {
        named_vars(self, |place, layer| place.path_of(layer))
    }

    /// Turns the adapters' dropout on or off. It starts off.
    fn set_training(&mut self, training: bool) {
        // First parts from any clone the layers that sit behind an `Arc`. Those that cannot be parted switch for both.
        let _ = edit(self, |snapshot| snapshot.layers.iter_mut().try_for_each(|named| named.edit(|_| Ok(()))));
        for_each_layer(self, |_, layer| layer.masks.set_training(training));
    }

    /// Sets how linear layers and convolutions multiply by their frozen weights, and with them a run's attention.
    /// It starts as [`Precision::Exact`].
    ///
    /// A layer whose own forward does more than apply a dense weight, such as a `QMatMul`, keeps that forward.
    fn set_precision(&mut self, precision: Precision) -> Result<()> {
        edit(self, |snapshot| {
            let mut others = snapshot.layers.iter_mut().filter(|named| named.layer.precision != precision);
            others.try_for_each(|named| {
                named.edit(|layer| {
                    layer.precision = precision;
                    Ok(())
                })
            })
        })
    }

    /// Makes the dropout masks from here on a function of `key` and the config's seed, whatever ran before.
    fn reseed_dropout(&self, key: u64) {
        for_each_layer(self, |_, layer| layer.masks.reseed(key));
    }

    /// Folds the active adapters into the weights, so that they cost no time. Merging twice changes nothing.
    ///
    /// The sum is taken in f32 and rounded once to the base's type. It goes into new tensors, and the base stays beside
    /// them for [`unmerge`](Self::unmerge) and for other clones. Switching or loading an adapter unmerges first.
    fn merge(&mut self) -> Result<()> {
        edit(self, |snapshot| {
            if snapshot.active_adapters().is_empty() {
                return Err(Error::invalid("there is no active adapter to merge; inject, load or switch to one first"));
            }
            snapshot.edit_adapted(Layer::merge)
        })
    }

    /// Goes back to the base weights, bit for bit, with the adapters beside them.
    fn unmerge(&mut self) -> Result<()> {
        edit(self, |snapshot| {
            snapshot.edit_adapted(|layer| {
                layer.unmerge();
                Ok(())
            })
        })
    }

    /// Adds a fresh adapter beside any others. It is switched on only if it is the model's first.
    fn add_adapter(&mut self, name: &str, config: &LoraConfig) -> Result<()> {
        edit(self, |snapshot| {
            snapshot.add_fresh(name, config)?;
            snapshot.activate_if_first(name)
        })
    }

    /// Drops an adapter and all that it brought.
    fn remove_adapter(&mut self, name: &str) -> Result<()> {
        edit(self, |snapshot| {
            snapshot.adapter(name)?;
            snapshot.remove(name)
        })
    }

    /// Switches to one adapter.
    fn set_adapter(&mut self, name: &str) -> Result<()> {
        self.set_adapters(&[(name, 1.0)])
    }

    /// Applies several adapters at once, each update times its weight.
    ///
    /// Saved modules and biases apply whole, so two adapters that both replace one tensor are refused.
    fn set_adapters(&mut self, weighted: &[(&str, f64)]) -> Result<()> {
        edit(self, |snapshot| snapshot.activate(weighted))
    }

    /// Gives each row of a batch its own adapter, or with `None` the base, until adapters are next switched.
    ///
    /// The base weights are read once for all rows. The input of each adapted layer must have the batch as its first
    /// dimension. Meanwhile no adapter counts as active, so a layer's `weight()` is the base's.
    fn set_row_adapters(&mut self, adapters: &[Option<&str>]) -> Result<()> {
        edit(self, |snapshot| snapshot.activate_by_row(adapters, None))
    }

    /// As [`set_row_adapters`](Self::set_row_adapters), for a model whose layers may also get the sequences' tokens
    /// laid end to end, as `packing` describes them.
    fn set_packed_adapters(&mut self, adapters: &[Option<&str>], packing: &Packing) -> Result<()> {
        edit(self, |snapshot| snapshot.activate_by_row(adapters, Some(packing)))
    }

    /// Switches every adapter off, which leaves the base model.
    fn disable_adapters(&mut self) -> Result<()> {
        self.set_adapters(&[])
    }

    /// Adds one adapter that computes what [`set_adapters`](Self::set_adapters) would with `weighted`, switched off.
    ///
    /// This is exact: in each layer its rank is the sum of theirs. DoRA adapters have no such sum and are refused.
    fn combine_adapters(&mut self, name: &str, weighted: &[(&str, f64)]) -> Result<()> {
        let mut sources = Snapshot::of(self)?;
        sources.activate(weighted)?;
        edit(self, |snapshot| snapshot.add_combined(name, &sources))
    }

    /// The names of all adapters, sorted.
    fn adapter_names(&self) -> Vec<String> {
        let names = |snapshot: Snapshot| snapshot.adapters().iter().map(|adapter| adapter.name.clone()).collect();
        Snapshot::of(self).map(names).unwrap_or_default()
    }

    /// The config of an adapter, with the model's defaults filled in.
    fn adapter_config(&self, name: &str) -> Option<LoraConfig> {
        Some(Snapshot::of(self).ok()?.adapter(name).ok()?.config.clone())
    }
}

impl<M: LoraModel + ?Sized> LoraOps for M {}

fn edit<M: LoraModel + ?Sized, T>(model: &mut M, change: impl FnOnce(&mut Snapshot) -> Result<T>) -> Result<T> {
    let mut snapshot = Snapshot::of(model)?;
    let outcome = change(&mut snapshot)?;
    snapshot.commit(model)?;
    Ok(outcome)
}

/// The names that [`LoraOps::named_trainable_vars`] would give if paths came from fields alone.
pub(crate) fn var_names_by_field<M: LoraModel + ?Sized>(model: &M) -> Vec<String> {
    named_vars(model, |place, _| place.field).into_iter().map(|(name, _)| name).collect()
}

fn named_vars<M: LoraModel + ?Sized>(
    model: &M,
    path: for<'a> fn(Place<'a>, &'a Layer) -> &'a str,
) -> Vec<(String, Var)> {
    let (mut seen, mut vars) = (HashSet::new(), Vec::new());
    for_each_layer(model, |place, layer| {
        let several = layer.active_parts().count() > 1;
        for part in layer.active_parts() {
            let owner = if several { format!("@{}", part.adapter.name) } else { String::new() };
            for (slot, var) in part.params().filter_map(|(slot, param)| Some((slot, param.var.as_ref()?))) {
                if seen.insert(var.id()) {
                    vars.push((part.key(path(place, layer), layer.kind(), slot) + &owner, var.clone()));
                }
            }
        }
    });
    vars
}

/// For the methods that return no result. A traversal that fails has already failed `inject`, with its message.
fn for_each_layer<M: LoraModel + ?Sized>(model: &M, found: impl FnMut(Place<'_>, &Layer)) {
    let _ = walk(model, found);
}

/// The precision of the first layer that is not exact.
pub(crate) fn inexact_precision<M: LoraModel + ?Sized>(model: &M) -> Option<Precision> {
    let mut found = None;
    for_each_layer(model, |_, layer| found = found.or(Some(layer.precision).filter(|it| *it != Precision::Exact)));
    found
}

/// Whether an active adapter drops inputs in training.
pub(crate) fn has_dropout<M: LoraModel + ?Sized>(model: &M) -> bool {
    let mut found = false;
    for_each_layer(model, |_, layer| found |= layer.active_parts().any(|part| part.adapter.config.dropout > Some(0.0)));
    found
}

/// Whether it does so now.
pub(crate) fn is_dropping<M: LoraModel + ?Sized>(model: &M) -> bool {
    let mut is_training = false;
    for_each_layer(model, |_, layer| is_training |= layer.masks.is_training());
    is_training && has_dropout(model)
}

/// Parts the model from the variables that it shares with its clones. Returns a checksum of what its active adapters
/// change, unless they change nothing and have been switched off.
pub(crate) fn freeze_adapters<M: LoraModel + ?Sized>(model: &mut M) -> Result<Option<u64>> {
    edit(model, |snapshot| {
        let mut hash = Fnv::new();
        snapshot.layers.iter().try_for_each(|named| named.layer.feed_changes(&mut hash))?;
        if hash.0 == Fnv::new().0 {
            return snapshot.activate(&[]).map(|()| None);
        }
        snapshot.edit_adapted(|layer| Ok(layer.freeze_adapters()?)).map(|()| Some(hash.0))
    })
}

/// A key for the random choices of one batch, or none outside training. It follows `reseed_dropout`.
pub(crate) fn next_training_key<M: LoraModel + ?Sized>(model: &M) -> Option<u64> {
    let mut key = None;
    for_each_layer(model, |_, layer| _ = key.get_or_insert_with(|| layer.masks.next()));
    key.flatten()
}

/// The number of rows in the first embedding.
pub(crate) fn token_rows<M: LoraModel + ?Sized>(model: &M) -> Option<usize> {
    let mut rows = None;
    for_each_layer(model, |_, layer| {
        rows = rows.or_else(|| (layer.kind() == Kind::Embedding).then(|| layer.dims()[0]))
    });
    rows
}

/// Makes every embedding return `dtype`, whatever its table is stored in.
pub(crate) fn set_embedding_dtype<M: LoraModel + ?Sized>(model: &mut M, dtype: DType) -> Result<()> {
    edit(model, |snapshot| {
        snapshot.layers.iter_mut().filter(|named| named.layer.kind() == Kind::Embedding).try_for_each(|named| {
            named.edit(|layer| {
                layer.set_output_dtype(dtype);
                Ok(())
            })
        })
    })
}
