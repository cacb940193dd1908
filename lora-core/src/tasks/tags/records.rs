//! Records of words and their tags, or of a text and its entities.

use serde::Serialize;
use serde_json::Value;

use super::spans::{self, Span};
use crate::error::Result;
use crate::heads::{ClassIds, normalised};
use crate::records::meaning::Meaning;
use crate::records::values::{self, IGNORED, Refusal, present, same_name};
use crate::records::{AnyOf, Columns, DataFiles, Fields, Record, meaning};
use crate::setting::{LABEL_FIELD, TEXT_FIELD};
use crate::tasks::classes::{Census, labels};
use crate::tasks::{DataOptions, Encoder, Example, Input, Inputs, Reader, Sequence};
use crate::terminal::quoted;

type TaggedWord = (String, String);

const WORDS: &str = "tokens";
const TAG_FIELDS: [&str; 3] = ["tags", "ner_tags", "labels"];
const SPAN_FIELDS: [&str; 4] = ["label", "labels", "entities", "spans"];

/// The field names in force, and the model's tags.
pub(super) struct Schema<'a> {
    options: &'a DataOptions,
    words: &'a str,
    pub(super) tags: ClassIds,
}

/// A list, or a cell with spaces between its entries.
fn entries(name: &str, value: &Value) -> Result<Vec<String>, Refusal> {
    let spaced = || Some(value.as_str()?.split_whitespace().map(str::to_owned).collect());
    values::texts(name, value).or_else(|why| spaced().ok_or(why))
}

impl<'a> Schema<'a> {
    pub(super) fn new(options: &'a DataOptions, tags: Vec<String>) -> Self {
        Self { options, words: options.text_field.as_deref().unwrap_or(WORDS), tags: ClassIds::new(tags) }
    }

    fn tag_field(&self, fields: &Fields) -> &'a str {
        let found = TAG_FIELDS.into_iter().find(|name| present(fields, name).is_some());
        let found = found.or_else(|| TAG_FIELDS.into_iter().find(|name| values::find(fields, name).is_some()));
        self.options.label_field.as_deref().or(found).unwrap_or(TAG_FIELDS[0])
    }

    /// Whether the record has a tag for each of its words, or entities in its text.
    pub(super) fn fits(&self, fields: &Fields) -> bool {
        let first_span = |spans| Span::of(values::list("", spans).ok()?.first()?);
        self.has_words(fields) || spans_of(fields, self.options).and_then(first_span).is_some()
    }

    fn has_words(&self, fields: &Fields) -> bool {
        let is_listed = |words: &Value| self.words == WORDS || words.is_array();
        present(fields, self.words).is_some_and(is_listed) && values::find(fields, self.tag_field(fields)).is_some()
    }

    /// The fields of a text and of its entities, unless the record has words.
    fn span_fields(&self, fields: &Fields) -> Option<[&'a str; 2]> {
        let text = self.options.text_field.as_deref().unwrap_or("text");
        let spans = span_field(fields, self.options).filter(|_| !self.has_words(fields))?;
        let is_list = |value: &Value| {
            meaning::is_empty(value) || values::list("", value).is_ok_and(|it| it.iter().all(|it| !it.is_string()))
        };
        let has_text = values::find(fields, text).is_some_and(|text| !text.is_array());
        (has_text && values::find(fields, spans).is_some_and(is_list)).then_some([text, spans])
    }

    pub(super) fn tags_in(&self, files: &DataFiles) -> Result<Vec<String>> {
        let census = Census::of(files, self, self.options, |record| {
            if let Some([_, name]) = self.span_fields(record.fields) {
                let spans = record.peek(name).and_then(|spans| Span::all(name, spans).ok()).unwrap_or_default();
                let tags = spans.iter().flat_map(|span| ["B", "I"].map(|letter| format!("{letter}-{}", span.kind)));
                return Some((name, tags.chain(["O".to_owned()]).collect()));
            }
            let name = self.tag_field(record.fields);
            let tags = entries(name, values::find(record.fields, name)?).unwrap_or_default();
            Some((name, tags.into_iter().filter(|tag| normalised(tag) != "-100").collect()))
        });
        Ok(census?.classes())
    }

    /// Each word with its tag, and the field of the tags.
    fn tagged(&self, record: &Record<'_>) -> Result<(Vec<TaggedWord>, &'a str), Refusal> {
        if let Some(names @ [text, name]) = self.span_fields(record.fields) {
            let text = values::text(text, record.need(text, TEXT_FIELD, names)?)?;
            let spans = Span::all(name, record.need(name, LABEL_FIELD, names)?)?;
            return Ok((spans::tagged_words(&text, spans)?, name));
        }
        let names = [self.words, self.tag_field(record.fields)];
        let words = entries(names[0], record.need(names[0], TEXT_FIELD, names)?)?;
        let tags = entries(names[1], record.need(names[1], LABEL_FIELD, names)?)?;
        if words.len() != tags.len() {
            let [of_words, of_tags] = names.map(quoted);
            return Err(format!(
                "{of_words} has {} entries, but {of_tags} has {}; give each word one tag",
                words.len(),
                tags.len()
            ));
        }
        Ok((words.into_iter().zip(tags).collect(), names[1]))
    }
}

fn span_field<'a>(fields: &Fields, options: &'a DataOptions) -> Option<&'a str> {
    options.label_field.as_deref().or_else(|| SPAN_FIELDS.into_iter().find(|name| values::find(fields, name).is_some()))
}

/// What may be the entities of a record's text.
pub(in crate::tasks) fn spans_of<'f>(fields: &'f Fields, options: &DataOptions) -> Option<&'f Value> {
    values::find(fields, span_field(fields, options)?)
}

/// A word that has no token.
#[derive(Debug, Serialize)]
pub(super) struct Unread {
    /// How many tagged words of its part come before it.
    pub(super) after: usize,
    pub(super) tag: u32,
}

impl Reader for Schema<'_> {
    /// Each word with the id of its tag.
    type Typed = Vec<(String, u32)>;
    type Target = Vec<Unread>;

    fn columns(&self) -> &dyn Columns {
        self
    }

    fn parse(&self, record: &Record<'_>) -> Result<Self::Typed, Refusal> {
        if record.is_prose() {
            return Err(
                "is plain text, but token classification needs a word and its tag on each line, and a blank line after each \
                        sentence; if it has those, name it .conll to see where it differs"
                    .to_owned(),
            );
        }
        let (words, field) = self.tagged(record)?;
        let with_id = |(word, tag): (String, String)| match normalised(&tag).as_str() {
            "" => Err("a tag is empty; write O for a word that is no entity".to_owned()),
            "-100" => Ok((word, IGNORED)),
            tag => Ok((word, labels::id(record, tag, record.class_names(field), &self.tags)?)),
        };
        words.into_iter().map(with_id).collect()
    }

    /// A word's first token has its tag, and a long sentence is read in parts of whole words, as `predict` reads it.
    fn encode(
        &self,
        words: &Self::Typed,
        encoder: &Encoder<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Example<Self::Target>>> {
        let tokenizer = encoder.tokenizer()?;
        let (room, mut parts) = (tokenizer.room_within(encoder.max_len)?, Vec::new());
        let mut part = Part::default();
        for &(ref word, tag) in words {
            let mut ids = tokenizer.encode_word(word)?;
            let lost = ids.drain(room.min(ids.len())..).count();
            if ids.is_empty() {
                warnings
                    .push("a word has no token, so its tag is not learnt; an entity there counts as missed".to_owned());
                part.unread.push(Unread { after: part.tagged, tag });
                continue;
            }
            if part.ids.len() + ids.len() > room {
                parts.push(std::mem::take(&mut part));
            }
            part.ids.extend(ids);
            part.targets.push(tag);
            part.targets.resize(part.ids.len(), IGNORED);
            (part.tagged, part.lost) = (part.tagged + usize::from(tag != IGNORED), part.lost + lost);
        }
        let sequence = |Part { ids, targets, unread, lost, .. }| {
            let framed = tokenizer.framed(&ids);
            let mut aligned = [vec![IGNORED; tokenizer.start_tokens().len()], targets].concat();
            aligned.resize(framed.len(), IGNORED);
            Ok(Example::new([encoder.checked(Sequence::with_targets(framed, aligned, lost))?], unread))
        };
        parts.into_iter().chain([part]).map(sequence).collect()
    }

    /// A label or a score of the whole sentence says nothing of its words.
    fn objection(&self, _: &Self::Typed, _: Meaning, _: &str) -> Option<String> {
        None
    }
}

/// As many words of a sentence as the model reads at once.
#[derive(Default)]
struct Part {
    ids: Vec<u32>,
    targets: Vec<u32>,
    tagged: usize,
    unread: Vec<Unread>,
    lost: usize,
}

impl Columns for Schema<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        let own = [WORDS, self.words].into_iter().chain(self.options.label_field.as_deref());
        own.chain(TAG_FIELDS).chain(SPAN_FIELDS).chain(["text"]).any(|wanted| same_name(name, wanted))
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        let has_input = names.iter().any(|name| same_name(name, self.words) || same_name(name, "text"));
        has_input && names.iter().filter(|it| self.is_wanted(it)).count() > 1
    }
}

/// Each record's text, or its words with spaces between them.
pub(super) fn inputs(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Input>> {
    let text = options.text_field.as_deref().unwrap_or("text");
    Inputs::read(files, options, &AnyOf(&[text, WORDS]), text, |record| {
        let name = if record.peek(text).is_none() && record.peek(WORDS).is_some() { WORDS } else { text };
        let text = match record.require(name, TEXT_FIELD, [name, "tags"])? {
            words if words.is_array() || name == WORDS => entries(name, words)?.join(" "),
            text => values::text(name, text)?,
        };
        Ok(Input::new(&text, None))
    })
}
