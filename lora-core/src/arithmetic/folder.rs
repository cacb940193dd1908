//! The folder of an adapter that arithmetic has made.

use std::path::Path;

use crate::checkpoint::TOKENIZER_FILES;
use crate::error::{Error, Result};
use crate::outputs::run_files::{STATE, TRAINED};
use crate::outputs::{FolderClaim, Handover, Outputs};
use crate::setting::{OUT, OVERWRITE};
use crate::{adapter, atomic};

/// Stands in the folder while its files are replaced.
const UNFINISHED: &str = ".adapter.partial";

pub(super) struct AdapterFolder(FolderClaim);

impl AdapterFolder {
    pub(super) fn claim(outputs: &Outputs, out: &Path, overwrite: bool) -> Result<Self> {
        let claim = outputs.folder(out)?;
        replaced_files().into_iter().try_for_each(|name| claim.check(name))?;
        let why = match () {
            () if claim.holds("config.json") => format!("holds a model; choose another {OUT}"),
            () if claim.holds(STATE) => {
                format!("holds a training run, which would lose its adapter; choose another {OUT}")
            }
            () if overwrite || claim.is_empty() || claim.holds(UNFINISHED) => return Ok(Self(claim)),
            () => format!("already exists; pass {OVERWRITE} to replace it, or another {OUT}"),
        };
        Err(Error::file(out, why))
    }

    /// Has `write` save the adapter in a folder that has its `companions`, and then puts all that in the old one's place.
    pub(super) fn save(
        mut self,
        companions: &[(&str, Vec<u8>)],
        write: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let (staged, card) = (self.0.stage()?, self.0.path().join(adapter::CARD_FILE));
        companions.iter().try_for_each(|(name, bytes)| atomic::write(&staged.join(name), bytes))?;
        write(&staged)?;
        if card.exists() && !adapter::is_card(&card) {
            let _ = std::fs::remove_file(staged.join(adapter::CARD_FILE));
        }
        let keystones = [adapter::CONFIG_FILE, adapter::WEIGHTS_FILE];
        self.0.commit(Handover { marker: UNFINISHED, keystones: &keystones, stale: &replaced_files() })
    }
}

fn replaced_files() -> Vec<&'static str> {
    [&adapter::FILES[..], &TOKENIZER_FILES, &[TRAINED]].concat()
}
