//! Brings the header of an earlier resume state to the present revision of its format.
//!
//! | Revision | Written by | Differs from the next |
//! |---|---|---|
//! | 0 | commit 957c5ca | lacks the base's checksum, the date and further adapters, and read some text otherwise |
//! | 1 | commit e1165f4 | has those under `further`, has `shuffle` in place of `no-shuffle`, took prompts as they were written, let held-out records overlap with the rest, and lacks the class weights and the checksum of a program's model |
//!
//! Either may name its tensors by the fields of a model that has since taken its checkpoint's names.

use super::examples::Examples;
use super::identity::{BASE_CHECKSUM, BASE_WEIGHTS, CLASS_WEIGHTS, DATA, DATE, FORMAT, HELD_OUT_DATA, RunIdentity};
use super::state::{Header, REVISION};
use crate::model::{LoraModel, LoraOps, var_names_by_field};
use crate::setting::{ALLOW_OVERLAP, OVERWRITE};

impl Header {
    /// The part that needs no model.
    pub(super) fn with_present_keys(mut self) -> Self {
        if self.revision < REVISION {
            self.revision = u32::from(self.further.is_some());
            self.settings.extend(&self.further.take().unwrap_or_default());
            // Only the command's runs name their model.
            let is_of_command = self.settings.get("the model").is_some();
            self.settings.set_if(FORMAT, is_of_command.then_some("as-written"));
            let has_held_out = is_of_command && self.settings.get(HELD_OUT_DATA).is_some();
            self.settings.set_if(ALLOW_OVERLAP.name(), has_held_out.then_some(true));
            let is_in_order = self.settings.remove("shuffle").is_some_and(|shuffle| shuffle == "false");
            self.settings.set_if("no-shuffle", is_in_order.then_some(true));
        }
        self
    }

    /// Fills in from the run that is to go on, `now`, what the state cannot tell. Returns a warning if that is other data.
    pub(super) fn migrate<M: LoraModel + ?Sized>(
        &mut self,
        now: &RunIdentity,
        model: &M,
        examples: &Examples<'_, M>,
    ) -> Option<String> {
        let names = var_names_by_field(model).into_iter().zip(model.named_trainable_vars());
        for (entry, (by_field, (name, _))) in self.tensors.iter_mut().zip(names) {
            if entry.name == by_field {
                entry.name = name;
            }
        }
        for name in [BASE_WEIGHTS, CLASS_WEIGHTS].into_iter().filter(|_| self.revision < REVISION) {
            self.settings.set_if(name, now.get(name));
        }
        if self.revision > 0 {
            return None;
        }
        let is_unknown = |name: &str| [BASE_CHECKSUM, DATE].contains(&name) || name.contains(" of the adapter ");
        now.each().filter(|(name, _)| is_unknown(name)).for_each(|(name, value)| self.settings.set(name, value));
        // Text that a later release reads rightly cannot be told from text that has changed.
        let mut adopt = |name: &str| {
            let value = now.get(name).filter(|&value| self.settings.get(name).is_some_and(|own| own != value));
            self.settings.set_if(name, value);
            value.is_some()
        };
        let is_read_otherwise = examples.is_from_text && (adopt(DATA) | adopt(HELD_OUT_DATA));
        is_read_otherwise.then(|| {
            adopt("steps");
            format!(
                "the data gives other tokens than when an earlier release saved this run, which goes on with the new ones. This \
                 release corrects how some records are read; if you changed the data, start again with {OVERWRITE}"
            )
        })
    }
}
