//! `lora predict` and `lora embed`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::flags::{ClassNamesFlag, DeviceFlags, ModelFlags, With};
use super::load::load;
use super::output::Output;
use super::results::{self, OutFlags, one_line};
use super::table_flags::{FlagsOf, choice};
use crate::checkpoint::LoadOptions;
use crate::config::TaskName;
use crate::data::{DataFiles, DataOptions};
use crate::error::{Error, Result};
use crate::outputs::Outputs;
use crate::records::{Row, has_data_ending};
use crate::results::{Predicted, predict_all};
use crate::runs::Numbers;
use crate::tasks::{self, Input};
use crate::terminal::{counted, quoted, shell_word};

#[derive(Debug, Args)]
#[command(mut_args(|flag| if flag.get_help_heading() == Some("Preferences and rewards") { flag.hide(true) } else { flag }))]
#[command(after_help = "\
Examples:
  lora predict --model VISION_MODEL cat.jpg dog.png
  lora predict --adapter my-adapter \"A fine film\" \"Two hours lost\" --json
  lora predict --adapter my-adapter --data reviews.csv --out classified.csv
  lora predict --model RERANKER \"Who wrote Emma?\" --pair \"Emma is by Jane Austen.\" --pair \"It rains.\"")]
pub(super) struct Flags {
    #[command(flatten)]
    common: CommonFlags,
    /// The second text of a pair. Give one for each INPUT, or any number for a single INPUT
    #[arg(long, value_name = "TEXT", conflicts_with = "data", allow_hyphen_values = true)]
    pair: Vec<String>,
    /// The field or column that holds the second text [default: the adapter's, or text_pair]
    #[arg(long, value_name = "NAME", conflicts_with = "inputs")]
    pair_field: Option<String>,
    /// What the model is for [default: what the adapter or the model says]
    #[arg(long, value_parser = choice::<TaskName>())]
    task: Option<TaskName>,
    /// In multi-label classification, the probability above which a label is given [default: 0.5]
    #[arg(long, value_name = "PROBABILITY")]
    threshold: Option<f64>,
    #[command(flatten)]
    classes: ClassNamesFlag,
    #[command(flatten)]
    numbers: FlagsOf<Numbers>,
}

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  lora embed --model sentence-transformers/all-MiniLM-L6-v2 \"A fine film\" --json
  lora embed --adapter my-adapter --data passages.csv --out vectors.jsonl")]
pub(super) struct EmbedFlags {
    #[command(flatten)]
    common: CommonFlags,
    /// Put the model's prompt of this name, such as query, before each text [default: its default prompt]
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// Keep only the first so many dimensions [default: the checkpoint's]
    #[arg(long, value_name = "SIZE")]
    truncate_dim: Option<usize>,
}

#[derive(Debug, Args)]
struct CommonFlags {
    #[command(flatten)]
    model: ModelFlags,
    /// Texts, or image files for a vision model
    #[arg(value_name = "INPUT", required_unless_present = "data")]
    #[arg(conflicts_with_all = ["data", "out", "overwrite", "text_field", "encoding"])]
    inputs: Vec<String>,
    /// Take each record of these files, each line of a .txt file, or each image in a folder
    #[arg(long, value_name = "PATH", num_args = 1..)]
    data: Vec<PathBuf>,
    #[command(flatten)]
    out: OutFlags,
    /// The field or column that holds the text [default: the adapter's, or text]
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// The encoding of text files, such as windows-1250 [default: detected]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// Inputs that go through the model at once
    #[arg(long, value_name = "N", default_value_t = 8)]
    batch_size: usize,
    /// Cut each text after this many tokens; token classification reads it in parts of as many [default: the model's context]
    #[arg(long, value_name = "TOKENS")]
    max_len: Option<usize>,
    #[command(flatten)]
    device: DeviceFlags,
}

pub(super) fn run(flags: &Flags, output: &Output) -> Result<()> {
    let options = flags
        .numbers
        .added_to(DataOptions::default())
        .with(flags.pair_field.as_ref(), DataOptions::pair_field)
        .with(flags.threshold, DataOptions::threshold);
    let (texts, pairs) = (&flags.common.inputs, &flags.pair);
    let typed = match (texts.len(), pairs.len()) {
        (_, 0) => texts.iter().map(|text| Input::new(text, None)).collect(),
        (count, of_pairs) if count == 1 || count == of_pairs => {
            texts.iter().cycle().zip(pairs).map(|(text, pair)| Input::new(text, Some(pair))).collect()
        }
        (count, of_pairs) => {
            return Err(Error::invalid(format!("{count} inputs need as many of --pair, not {of_pairs}")));
        }
    };
    let loading = flags.common.device.load_options()?.task(flags.task).class_names(flags.classes.names());
    flags.common.answer(typed, loading, options, None, output)
}

pub(super) fn embed(flags: &EmbedFlags, output: &Output) -> Result<()> {
    let options = DataOptions::default()
        .with(flags.prompt_name.as_ref(), DataOptions::prompt_name)
        .with(flags.truncate_dim, DataOptions::truncate_dim);
    let typed = flags.common.inputs.iter().map(|text| Input::new(text, None)).collect();
    let loading = flags.common.device.load_options()?.task(TaskName::Embed);
    flags.common.answer(typed, loading, options, Some("embedding"), output)
}

impl CommonFlags {
    /// Reports each record, or `typed` input, with what the model makes of it. Standard output may show `only` one field.
    fn answer(
        &self,
        typed: Vec<Input>,
        loading: LoadOptions,
        options: DataOptions,
        only: Option<&str>,
        output: &Output,
    ) -> Result<()> {
        self.device.warn_of_idle(output);
        self.check_inputs()?;
        let data = (!self.data.is_empty()).then(|| DataFiles::open_held_out(&self.data)).transpose()?;
        let (files, task) = (self.model.open(None)?, loading.task);
        let file =
            data.as_ref().map_or(Ok(None), |data| self.out.claim(Outputs::default(), (&files, &loading), data))?;
        let model = load(&files, loading, output)?;
        if task.is_none() && model.task_name() == Some(TaskName::Embed) {
            let fix = "use `lora embed`, or train a head with `lora train` and pass the result as --adapter";
            return Err(Error::invalid(format!("this model gives embeddings, and has no classification head; {fix}")));
        }
        let options = options
            .with(self.max_len, DataOptions::max_len)
            .with(self.text_field.as_ref(), DataOptions::text_field)
            .with(self.encoding.as_ref(), DataOptions::encoding);
        let read = data.map(|data| data.inputs_for(&model, &options.clone().as_trained(&model, &data)?)).transpose()?;
        let warnings = tasks::warnings_of_predicting(&model, &files.checkpoint, &options)?;
        read.iter().flat_map(|read| read.warnings()).chain(&warnings).for_each(|warning| output.warning(warning));
        let inputs = read.as_ref().map_or(&typed[..], |read| read.inputs());
        let count = inputs.len();

        let (reading, progress) = ((&options, self.batch_size), results::progress("Reading", count, output));
        let journal = predict_all((&model, &files), inputs, reading, file.as_ref(), progress)?;
        let predicted = |index| journal.get::<Predicted>(index);
        if let cut @ 1.. = (0..count).map(|index| Ok(usize::from(predicted(index)?.is_cut))).sum::<Result<_>>()? {
            let texts = counted(cut, "text");
            output.warning(format!("only the start of {texts} was read, up to the limit on tokens (--max-len)"));
        }

        let record = |index| read.as_ref().map_or(Ok(Row::default()), |read| read.row(index));
        let row = |index| Ok(record(index)?.joined(predicted(index)?.fields));
        let line = |index: usize| {
            let (input, cells) = (&inputs[index], predicted(index)?.cells);
            let shown =
                [input.text()].into_iter().chain(input.pair()).filter(|_| model.task_name() != Some(TaskName::Embed));
            output
                .piece(&(Vec::from_iter(cells.iter().map(String::as_str).chain(shown).map(one_line)).join("\t") + "\n"))
        };
        match &file {
            Some(file) => results::write(file, count, row, output)?,
            None => (0..count).try_for_each(line)?,
        }
        match only {
            Some(name) => {
                output.json_list(count, |index| Ok(predicted(index)?.fields.get(name).map(ToOwned::to_owned)))
            }
            None => output.json_list(count, row),
        }
    }

    fn check_inputs(&self) -> Result<()> {
        for input in self.inputs.iter().filter(|input| has_data_ending(input)) {
            if Path::new(input).is_file() {
                let fix = format!("to read what is in it, pass --data {}", shell_word(input));
                return Err(Error::file(input, format!("is a file; {fix}")));
            } else if !input.contains([' ', ':']) {
                let fix = "pass a file with --data; if it is a text, put it on a line of a .txt file";
                return Err(Error::invalid(format!(
                    "{} looks like a file's name, but there is none; {fix}",
                    quoted(input)
                )));
            }
        }
        Ok(())
    }
}
