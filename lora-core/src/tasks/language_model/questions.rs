//! A language model's records, split into what is asked and what should be answered.

use std::path::PathBuf;

use serde_json::Value;

use super::images::{has_images, is_image_field};
use super::messages::{chat, messages};
use super::records::{Transcripts, instruction_request, is_chat};
use crate::error::Result;
use crate::format::{ToolCall, Transcript};
use crate::records::values::{self, Refusal};
use crate::records::{Columns, DataFiles, Fields, Record};
use crate::setting::PROMPT_FIELD;
use crate::tasks::inputs::{Inputs, Question};
use crate::tasks::options::DataOptions;
use crate::tasks::prompt::{Content, Prompt};
use crate::tokenizer::{Chat, Message};

struct Reader<'a> {
    schema: Transcripts<'a>,
}

pub(in crate::tasks) fn read(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Question>> {
    let reader = Reader { schema: Transcripts::new(options) };
    Inputs::read(files, options, &reader, reader.schema.prompt, |record| record.with_all_media(reader.question(record)))
}

/// Each image with the instruction, as a record of its `file_name`.
pub(in crate::tasks) fn about(images: &[PathBuf], options: &DataOptions) -> Inputs<Question> {
    let mut questions = Inputs::empty();
    for path in images {
        let (prompt, name) =
            (Prompt::from(options.instruction.as_deref().unwrap_or_default()).image(path), path.display().to_string());
        let record = Fields::from_iter([("file_name".to_owned(), name.as_str().into())]);
        questions.push(Question { prompt, reference: None, reasoning: None, is_pair: false }, record, name);
    }
    questions
}

impl Reader<'_> {
    fn question(&self, record: &Record<'_>) -> Result<Question, Refusal> {
        let Transcripts { prompt, completion, .. } = self.schema;
        let has = |name: &str| record.peek(name).is_some();
        if self.schema.is_preference(record) {
            let [chosen, _] = self.schema.preference(record)?;
            return self.answered(record, chosen);
        }
        let names = [prompt, completion, "text", "instruction", "messages", "conversations"];
        if has_images(record) && !names.into_iter().chain(self.schema.options.text_field.as_deref()).any(has) {
            return self.unanswered(record, &self.schema.options.instruction_for(record).unwrap_or("".into()));
        }
        let is_whole = ["messages", "conversations"].into_iter().any(has) && !self.schema.names_pair();
        if !is_whole && !has(completion) {
            let is_other_kind = !self.schema.names_pair() && !has(prompt) && (has("text") || has("instruction"));
            if let Some(value) = values::present(record.fields, prompt).filter(|_| !is_other_kind) {
                record.take(prompt);
                return self.unanswered(record, value);
            }
            if self.schema.names_pair() {
                return Err(record.missing(prompt, PROMPT_FIELD, [prompt, completion]));
            }
            if let Some(instruction) = record.take_text("instruction")?.filter(|_| !has("output") && !has("response")) {
                return self.unanswered(record, &instruction_request(record, instruction)?.into());
            }
        }
        let mut question = self.answered(record, self.schema.transcript(record)?)?;
        question.reference.take_if(|_| self.schema.bad_mark(record).is_some());
        Ok(question)
    }

    fn answered(&self, record: &Record<'_>, kind: Transcript) -> Result<Question, Refusal> {
        match kind {
            Transcript::Completion { system, prompt, completion } => {
                let with_system =
                    system.map(|it| Content::Chat(Chat::new([("user", &*prompt)]).with_system(Some(&it))));
                let prompt = with_system.unwrap_or(Content::Text(prompt)).into();
                Ok(Question { prompt, reference: Some(completion), reasoning: None, is_pair: true })
            }
            Transcript::Chat(chat) => Ok(without_answer(chat, false)),
            Transcript::Instruction(chat) => Ok(without_answer(chat, true)),
            Transcript::Text { text, .. } => self.unanswered(record, &text.into()),
            Transcript::Tokens { .. } => {
                Err("has only \"input_ids\", but generating needs a \"prompt\" or \"messages\"".to_owned())
            }
        }
    }

    fn unanswered(&self, record: &Record<'_>, prompt: &Value) -> Result<Question, Refusal> {
        let name = self.schema.prompt;
        let content = match prompt {
            _ if is_chat(prompt) => Content::Chat(chat(record, messages(record, name, prompt)?)?),
            _ if has_images(record) || ["system", "tools"].iter().any(|name| record.peek(name).is_some()) => {
                Content::Chat(chat(record, vec![Message::new("user", &values::text(name, prompt)?)])?)
            }
            _ => Content::Text(values::text(name, prompt)?),
        };
        Ok(Question { prompt: content.into(), reference: None, reasoning: None, is_pair: false })
    }
}

/// A lone instruction needs no chat template.
fn without_answer(mut chat: Chat, is_instruction: bool) -> Question {
    let answer = chat.messages.pop_if(|last| last.role() == "assistant");
    let call = |call| ToolCall::of(call).map_or_else(|| call["function"].clone(), |call| call.to_json());
    let reference = answer.as_ref().map(|answer| ToolCall::lines(&answer.text(), answer.calls.iter().map(call)));
    let content = match &chat.messages[..] {
        [only] if is_instruction && chat.variables.is_empty() && !chat.has_images() => Content::Text(only.text()),
        _ => Content::Chat(chat),
    };
    Question {
        prompt: content.into(),
        reference,
        reasoning: answer.as_ref().and_then(|it| it.reasoning.clone()),
        is_pair: false,
    }
}

impl Columns for Reader<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        self.schema.is_wanted(name)
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        let is_prompt =
            |name: &String| [self.schema.prompt, "instruction"].iter().any(|it| values::same_name(name, it));
        let is_image = |name: &String| self.schema.options.sees_images && is_image_field(name);
        names.iter().any(is_prompt) || names.iter().any(is_image) || self.schema.make_a_record(names)
    }
}
