//! Reads an embedder's data set.

use super::{Embeddings, PASSAGE, kind_of};
use crate::error::{Error, Result};
use crate::heads::Recipe;
use crate::records::meaning::{self, Meaning};
use crate::records::values::Refusal;
use crate::records::{Columns, Record};
use crate::setting::{CORPUS, IGNORE_FIELD, LABEL_FIELD, MATRYOSHKA_DIMS, TASK, TRUNCATE_DIM};
use crate::tasks::passages::{HARD_NEGATIVES, Hashes, Layout, Text, Texts, read_corpus};
use crate::tasks::task::Completed;
use crate::tasks::{Encoder, Example, Reader, Source};

struct Schema<'a> {
    layout: Layout<'a>,
    recipe: &'a Recipe,
    /// By the kind of text.
    prompts: [&'a str; 3],
}

pub(super) fn read(source: &mut Source<'_>) -> Result<Completed<Embeddings>> {
    let (options, recipe) = (source.encoder.options, Recipe::of(&source.encoder)?);
    recipe.warnings(false).iter().for_each(|warning| source.warnings.add("", warning));
    source.facts.max_len = recipe.limit(&source.encoder);
    source.heeded.extend([MATRYOSHKA_DIMS, TRUNCATE_DIM]);
    let [of_anchor, of_passage] = recipe.prompts_by_role()?;
    let schema =
        Schema { layout: Layout(options), recipe: &recipe, prompts: [of_anchor, of_passage, recipe.prompt(None)?] };
    let examples = source.examples(&schema)?;
    let corpus = read_corpus(source, |encoder, text| schema.text(encoder, text, PASSAGE))?;

    let hard_negatives =
        Some(source.encoder.setting(HARD_NEGATIVES)?).filter(|it| it.is_finite()).unwrap_or(0.0) as usize;
    if Hashes::are_scored(&examples)? {
        let mut given = [
            (HARD_NEGATIVES.setting, options.numbers.contains_key(HARD_NEGATIVES.setting.name())),
            (CORPUS, !corpus.is_empty()),
        ]
        .into_iter();
        if let Some((setting, _)) = given.find(|(_, is_given)| *is_given) {
            return Err(Error::setting(setting, "is for anchors with positives, and these pairs have scores"));
        }
        if options.is_for_training && examples.iter().all(|example| example.target.score == examples[0].target.score) {
            let why = format!(
                "gives all pairs one score, which orders nothing; if they all match, pass {IGNORE_FIELD} with its name"
            );
            return Err(Error::file(&source.files.name, why));
        }
    }
    let hard_negatives = if examples[0].target.score.is_some() { 0 } else { hard_negatives };
    source.facts.least_batch =
        if hard_negatives > 0 || examples.iter().any(|it| it.sequences.len() > 2) { 1 } else { 2 };
    let tokenizer = source.encoder.tokenizer()?;
    let [of_anchor, of_passage, of_alike] = schema.prompts.map(|prompt| recipe.skipped(tokenizer, prompt));
    let skipped = [of_anchor?, of_passage?, of_alike?];
    let nested_sizes = options.matryoshka_dims.clone();
    Ok((Embeddings { skipped, recipe, nested_sizes, hard_negatives, corpus }, examples))
}

impl Schema<'_> {
    fn text(&self, encoder: &Encoder<'_>, text: &str, kind: usize) -> Result<Text> {
        self.recipe.encode(encoder, self.prompts[kind], text).map(|sequence| Text::new(text, sequence))
    }
}

impl Reader for Schema<'_> {
    type Typed = Texts;
    type Target = Hashes;

    fn columns(&self) -> &dyn Columns {
        &self.layout
    }

    fn parse(&self, record: &Record<'_>) -> Result<Texts, Refusal> {
        let texts = self.layout.parse(record)?;
        // In NLI's files, 0 is the best match and 2 the worst.
        let may_be_class = |(score, name): &&(f32, String)| {
            let is_whole = record.peek(name).is_some_and(|value| !value.to_string().contains(['.', ',']));
            is_whole && *score == 2.0 && !meaning::names_a_score(name) && self.layout.0.label_field.is_none()
        };
        match texts.score.as_ref().filter(may_be_class) {
            Some((_, name)) => Err(format!(
                "{name:?} is 2, which may be a class or a score; pass {LABEL_FIELD} {name} if more is a better match, or {TASK} classify"
            )),
            None => Ok(texts),
        }
    }

    fn objection(&self, texts: &Texts, meaning: Meaning, name: &str) -> Option<String> {
        Layout::objection(texts, meaning, name)
    }

    fn encode(&self, texts: &Texts, encoder: &Encoder<'_>, _: &mut Vec<String>) -> Result<Vec<Example<Hashes>>> {
        texts.examples(|text, is_anchor| self.text(encoder, text, kind_of(texts.are_alike, is_anchor)))
    }
}
