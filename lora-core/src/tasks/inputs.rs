//! The records of a data set as things to ask a model.

use std::path::Path;
use std::sync::OnceLock;

use serde_json::{Map, Value};

use super::options::DataOptions;
use super::prompt::{Content, Prompt};
use crate::error::{Error, Result};
use crate::format::Transcript;
use crate::network::Model;
use crate::records::values::{self, Refusal};
use crate::records::{
    AnyOf, Columns, DataFile, DataFiles, EveryColumn, Fields, JsonRecords, Place, Record, Row, Warnings,
};
use crate::setting::TEXT_FIELD;

/// The inputs in some files, each with the record that it came from.
#[derive(Debug, Clone)]
pub struct Inputs<T> {
    pub(super) inputs: Vec<T>,
    /// The second text of each record, or nothing if the task has none.
    pub(super) pairs: Vec<Option<String>>,
    pub(super) records: JsonRecords,
    pub(super) parsed: OnceLock<Vec<Fields>>,
    pub(super) places: Vec<String>,
    pub(super) warnings: Vec<String>,
}

/// What a model is to give a prediction for.
#[derive(Debug, Clone)]
pub struct Input {
    text: String,
    pair: Option<String>,
    transcript: Option<Transcript>,
}

impl Input {
    /// A text or the path of an image, and the second text of a pair.
    pub fn new(text: &str, pair: Option<&str>) -> Self {
        Self { text: text.to_owned(), pair: pair.map(str::to_owned), transcript: None }
    }

    /// The text, the first of a pair, or the path.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The second text of a pair.
    pub fn pair(&self) -> Option<&str> {
        self.pair.as_deref()
    }

    /// The prompt and the answer that the pair stands for, if it came as such.
    pub fn transcript(&self) -> Option<&Transcript> {
        self.transcript.as_ref()
    }

    /// For a task that takes no pairs.
    pub(super) fn single(&self, model: &Model) -> Result<&str> {
        let refusal = || Error::invalid(format!("this model does {}, which takes no pairs of texts", model.task()));
        self.pair.as_ref().map_or(Ok(&self.text), |_| Err(refusal()))
    }
}

/// Its prompt and its answer are the pair.
impl From<Transcript> for Input {
    fn from(transcript: Transcript) -> Self {
        let (text, pair) = match transcript.prompt_and_answer() {
            (prompt, answer) if prompt.is_empty() => (answer, None),
            (prompt, answer) => (prompt, Some(answer)),
        };
        Self { text, pair, transcript: Some(transcript) }
    }
}

/// A prompt, and the answer that its record has for it.
#[derive(Debug, Clone)]
pub struct Question {
    pub(super) prompt: Prompt,
    pub(crate) reference: Option<String>,
    /// What its record thinks before that.
    pub(crate) reasoning: Option<String>,
    /// Whether its record is a prompt with a completion.
    pub(crate) is_pair: bool,
}

impl Question {
    /// All that comes before the answer.
    pub fn prompt(&self) -> &Prompt {
        &self.prompt
    }

    /// The last thing that it says.
    pub(crate) fn in_words(&self) -> String {
        match &self.prompt.content {
            Content::Text(text) | Content::Plain(text) => text.clone(),
            Content::Tokens(ids) => format!("{ids:?}"),
            Content::Audio(path, _) => path.file_name().unwrap_or_default().display().to_string(),
            Content::Chat(chat) => chat.messages.last().map(|last| last.text()).unwrap_or_default(),
        }
    }

    /// The record's completion, or the answer that its chat ends with.
    pub fn reference(&self) -> Option<&str> {
        self.reference.as_deref()
    }
}

impl<T> Inputs<T> {
    /// One for each record, in order.
    pub fn inputs(&self) -> &[T] {
        &self.inputs
    }

    /// The second text of the record at `index`, if that is a pair.
    pub fn pair(&self, index: usize) -> Option<&str> {
        self.pairs.get(index)?.as_deref()
    }

    /// The fields of each record.
    pub fn records(&self) -> &[Map<String, Value>] {
        self.parsed.get_or_init(|| self.records.clone().into_iter().collect())
    }

    /// The record at `index`, to be written out again.
    pub(crate) fn row(&self, index: usize) -> Result<Row> {
        serde_json::from_str(&self.records.0[index]).map_err(Error::invalid)
    }

    /// What reading changed or guessed.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The file and line of a record.
    pub(crate) fn place(&self, index: usize) -> &str {
        &self.places[index]
    }

    /// The inputs at these `indices`, if it has them all, without their records.
    pub(crate) fn only(&self, indices: &[usize]) -> Option<Self>
    where
        T: Clone,
    {
        let each = indices.iter().map(|&index| Some((self.inputs.get(index)?.clone(), self.places[index].clone())));
        let (inputs, places) = each.collect::<Option<_>>()?;
        Some(Self { inputs, places, ..Self::empty() })
    }

    pub(super) fn empty() -> Self {
        let (inputs, pairs, records, parsed, places, warnings) = Default::default();
        Self { inputs, pairs, records, parsed, places, warnings }
    }

    pub(super) fn push(&mut self, input: T, record: Fields, place: String) {
        self.inputs.push(input);
        self.records.0.push(Value::Object(record).to_string().as_str().into());
        self.places.push(place);
    }

    /// What `parse` makes of each record, less the fields that are ignored. In a file of plain text, each line is a record
    /// with the one field `line_field`.
    pub fn read(
        files: &DataFiles,
        options: &DataOptions,
        columns: &dyn Columns,
        line_field: &str,
        parse: impl Fn(&Record<'_>) -> Result<T, Refusal>,
    ) -> Result<Self> {
        let columns = &options.composers().map(|_| options.columns(columns))?;
        let (mut all, mut warnings) = (Self::empty(), Warnings::default());
        let add = |all: &mut Self, path: &Path, place: Place, fields: Fields| {
            let mut heeded = fields.clone();
            columns.prepare(&mut heeded).map_err(|why| place.error(path, why))?;
            let input = parse(&Record::new(&heeded).with_images(options.images_from(path)))
                .map_err(|why| place.error(path, why))?;
            all.push(input, fields, place.name(path));
            Ok(())
        };
        let wants_more = |all: &Self| options.first_records.is_none_or(|count| all.inputs.len() < count);
        for entry in files.entries(&mut warnings)? {
            let (file, first) =
                (DataFile::open(&entry, options.encoding.as_deref(), &mut warnings)?, all.records.0.len());
            file.for_each(&EveryColumn(columns), &mut warnings, |place, fields| {
                let Place::Document = place else {
                    return add(&mut all, &file.path, place, fields).map(|()| wants_more(&all));
                };
                let lines = (1..).zip(fields["text"].as_str().unwrap_or_default().lines());
                for (number, line) in lines.filter(|(_, line)| !line.trim().is_empty()) {
                    add(
                        &mut all,
                        &file.path,
                        Place::Line(number),
                        Fields::from_iter([(line_field.to_owned(), line.into())]),
                    )?;
                }
                Ok(true)
            })?;
            if !wants_more(&all) {
                break;
            }
            let written = file.records_as_written(&EveryColumn(columns));
            if let Some(written) = written.filter(|written| first + written.len() == all.records.0.len()) {
                all.records.0.splice(first.., written.into_iter().map(String::into_boxed_str));
            }
        }
        if all.inputs.is_empty() {
            return Err(Error::file(&files.name, "holds no records"));
        }
        Ok(Self { warnings: warnings.lines(), ..all })
    }
}

impl Inputs<Question> {
    /// The audio and image files that the questions name.
    pub(crate) fn media(&self) -> impl Iterator<Item = &Path> + Clone {
        self.inputs.iter().flat_map(|question| match &question.prompt.content {
            Content::Audio(path, _) => vec![&**path],
            Content::Chat(chat) => chat.images().filter_map(|image| image.path()).collect(),
            _ => Vec::new(),
        })
    }
}

impl Inputs<Input> {
    /// The text of each record.
    pub(super) fn texts(files: &DataFiles, options: &DataOptions) -> Result<Self> {
        let name = options.text_field.as_deref().unwrap_or("text");
        Self::read(files, options, &AnyOf(&[name]), name, |record| {
            Ok(Input::new(&values::text(name, record.require(name, TEXT_FIELD, [name, "label"])?)?, None))
        })
    }

    pub(super) fn into_texts(self) -> Inputs<String> {
        let Self { inputs, records, parsed, places, warnings, .. } = self;
        let (inputs, pairs) = inputs.into_iter().map(|input| (input.text, input.pair)).unzip();
        Inputs { inputs, pairs, records, parsed, places, warnings }
    }
}
