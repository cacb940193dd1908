//! A file's records with what a model made of each.

use std::path::PathBuf;

use clap::Args;

use super::output::Output;
use super::progress::Bar;
use crate::checkpoint::LoadOptions;
use crate::data::DataFiles;
use crate::error::Result;
use crate::open::ModelFiles;
use crate::outputs::Outputs;
use crate::records::Row;
use crate::results::ResultsFile;
use crate::terminal::{counted, with_commas};

#[derive(Debug, Args)]
pub(super) struct OutFlags {
    /// Write each record of --data with its result to this file: .jsonl, .json, .csv or .tsv. After a stop, the same
    /// command goes on from the results so far
    #[arg(long, value_name = "FILE", requires = "data")]
    out: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "out")]
    overwrite: bool,
}

impl OutFlags {
    /// The file, if one was asked for.
    pub(super) fn claim(
        &self,
        outputs: Outputs,
        model: (&ModelFiles, &LoadOptions),
        data: &DataFiles,
    ) -> Result<Option<ResultsFile>> {
        self.out.as_ref().map(|path| ResultsFile::claim(outputs, model, data, path, self.overwrite)).transpose()
    }
}

pub(super) fn write(
    file: &ResultsFile,
    count: usize,
    row: impl Fn(usize) -> Result<Row>,
    output: &Output,
) -> Result<()> {
    if let guarded @ 1.. = file.write(count, row)? {
        let cells = counted(guarded, "cell");
        output.warning(format!(
            "put a ' before {cells} that a spreadsheet would run as a formula; .jsonl keeps text as it is"
        ));
    }
    output.note("Saved", format!("{} to {}", counted(count, "record"), file.path().display()));
    Ok(())
}

/// Follows work on `count` records. It is first told how many an earlier run did, and then of further ones.
pub(super) fn progress(heading: &'static str, count: usize, output: &Output) -> impl FnMut(usize) {
    let mut bar = None;
    move |done| {
        if bar.is_none() && done > 0 {
            output.note("Resuming", format!("with {} of {} done", with_commas(done), counted(count, "record")));
        }
        bar.get_or_insert_with(|| Bar::new(heading, count, output)).advance(done);
    }
}

pub(super) fn one_line(text: &str) -> String {
    text.replace(['\n', '\t'], " ")
}
