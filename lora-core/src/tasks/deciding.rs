//! Gathers what decides the prompt format of a data set.

use super::inputs::{Inputs, Question};
use super::language_model::Transcripts;
use super::prompt::Content;
use super::source::Source;
use super::{DataOptions, PromptFormat};
use crate::config::Usage;
use crate::error::Result;
use crate::format::{Decided, Gaps, Transcript, Wishes};
use crate::network::Model;
use crate::records::Record;
use crate::setting::SEPARATOR;

/// A file whose first so many records have no prompt with a completion is not searched further.
const RECORDS_SEARCHED: usize = 1000;

impl DataOptions {
    pub(super) fn wishes(&self) -> Wishes<'_> {
        let separator = self.separator.as_deref().filter(|_| !self.recalled.contains(&SEPARATOR));
        Wishes { format: self.format, separator, system: self.system.as_deref(), is_for_training: self.is_for_training }
    }

    /// For reading as chats the records that were read as `usage` says.
    pub(crate) fn for_chats(self, usage: &Usage) -> Self {
        Self { format: Some(PromptFormat::Chat), separator: None, system: usage.system.clone(), ..self }
    }

    /// How to ask one prompt of a model that has been asked as `usage` says.
    pub(crate) fn usage_for_one(&self, usage: &Usage, has_template: bool) -> Result<Usage> {
        match self.format.is_none() && self.wishes().separator.is_none() {
            true => Ok(Usage { image_size: self.image_size.or(usage.image_size), ..usage.clone() }),
            false => self.usage_by(&Gaps::default(), usage, has_template),
        }
    }

    /// The same for the records of a data set.
    pub(crate) fn usage_for(
        &self,
        model: &Model,
        questions: &Inputs<Question>,
        usage: &Usage,
        has_template: bool,
    ) -> Result<Usage> {
        let mut gaps = Gaps::default();
        // A prompt with no answer does not tell how one would follow it.
        for question in questions.inputs().iter().filter(|question| question.is_pair && !model.task().has_encoder()) {
            if let Content::Text(prompt) = &question.prompt.content {
                gaps.add(prompt, question.reference().unwrap_or_default());
            }
        }
        let decided = if gaps.is_empty() {
            self.usage_for_one(usage, has_template)
        } else {
            self.usage_by(&gaps, usage, has_template)
        };
        Ok(decided?.for_records())
    }

    fn usage_by(&self, gaps: &Gaps, usage: &Usage, has_template: bool) -> Result<Usage> {
        let decided = Decided::new(Wishes { system: None, ..self.wishes() }, usage, gaps, has_template)?.usage;
        Ok(Usage {
            language: usage.language.clone(),
            image_size: self.image_size.or(usage.image_size),
            has_system: decided.has_system || decided.system.is_some(),
            ..decided
        })
    }
}

impl Source<'_> {
    /// Decides how the records' prompts and answers are put together, for a task that reads them as [`Transcripts`]. Call it
    /// before [`examples`](Self::examples).
    pub fn decide_format(&mut self) -> Result<()> {
        let (options, mut gaps, mut records) = (self.encoder.options, Gaps::default(), 0);
        let schema = Transcripts::new(options);
        options.find_record(self.files, &schema, |fields| {
            let record = Record::new(fields);
            let own = if schema.is_preference(&record) {
                schema.preference(&record).map(|[chosen, _]| chosen)
            } else {
                schema.transcript(&record)
            };
            if let Ok(Transcript::Completion { prompt, completion, .. }) = own
                && !(prompt.trim().is_empty() || completion.trim().is_empty())
            {
                gaps.add(&prompt, &completion);
            }
            records += 1;
            records >= RECORDS_SEARCHED && gaps.is_empty()
        });
        self.decide_by(&gaps)
    }

    pub(super) fn decide_by(&mut self, gaps: &Gaps) -> Result<()> {
        let (options, has_template) =
            (self.encoder.options, self.encoder.tokenizer().is_ok_and(|it| it.has_chat_template()));
        let wishes = options.wishes();
        self.encoder.format = match &options.format_of_training {
            // Held-out records that are written otherwise are still asked as the others are.
            Some(trained) if options.format != Some(PromptFormat::AsWritten) => trained.clone(),
            _ => Decided::new(wishes, &self.encoder.trained, gaps, has_template)?,
        };
        Ok(())
    }
}
