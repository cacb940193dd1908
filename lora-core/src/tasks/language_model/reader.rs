//! Records whose answers are right, or have been judged: two against each other, or one as good or bad.

use serde::Serialize;

use super::records::Transcripts;
use crate::error::Result;
use crate::format::Transcript;
use crate::records::meaning::Meaning;
use crate::records::values::Refusal;
use crate::records::{Columns, DataFiles, Record};
use crate::setting::{CHUNK, LABEL_FIELD, OBJECTIVE, TASK, TEXT_FIELD};
use crate::tasks::encoder::Encoder;
use crate::tasks::{DataOptions, Example, Objective, Reader, Records};
use crate::terminal::{quoted, shell_word};

/// The objective that was asked for, or else the one that the records' fields call for. Where several take such records, it
/// is the one by which the model was `trained`.
pub(super) fn objective_of(files: &DataFiles, options: &DataOptions, trained: Option<Objective>) -> Objective {
    let schema = Transcripts::new(options);
    let usual = || match options.find_record(files, &schema, |_| true) {
        Some(first) if schema.is_preference(&Record::new(&first)) => Objective::Dpo,
        Some(first) if schema.has_bad_answers(files, &first) => Objective::Kto,
        Some(first) if options.teacher.is_some() && schema.lacks_answer(&first) => Objective::DistillOnPolicy,
        _ if options.teacher.is_some() => Objective::Distill,
        _ => Objective::Sft,
    };
    options.objective.unwrap_or_else(|| {
        let usual = usual();
        trained
            .filter(|it| (it.records(), it.needs_teacher()) == (usual.records(), usual.needs_teacher()))
            .unwrap_or(usual)
    })
}

pub(super) enum Answered {
    Right(Transcript),
    /// The chosen answer and the rejected one.
    Pair([Transcript; 2]),
    Marked(Transcript, bool),
}

/// What is known of an example's answers, each of which is one of its sequences.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(super) enum Verdict {
    Right,
    FirstIsBetter,
    IsGood(bool),
    /// It has none yet, and is the prompt of this index.
    Unanswered(usize),
}

pub(super) struct Answering<'a> {
    pub(super) schema: Transcripts<'a>,
    pub(super) records: Records,
}

impl Reader for Answering<'_> {
    type Typed = Answered;
    type Target = Verdict;

    fn columns(&self) -> &dyn Columns {
        &self.schema
    }

    fn parse(&self, record: &Record<'_>) -> Result<Answered, Refusal> {
        let schema = &self.schema;
        let answered = match self.records {
            Records::Pairs => Answered::Pair(schema.preference(record)?.map(with_blank_answer)),
            Records::Marked => match (schema.mark(record)?, schema.transcript(record)?) {
                (_, Transcript::Text { .. } | Transcript::Tokens { .. }) => {
                    return Err("KTO needs \"prompt\" and \"completion\", or \"messages\"".to_owned());
                }
                (is_good, own) => Answered::Marked(with_blank_answer(own.with_last_answer_only(record)), is_good),
            },
            _ if record.is_prose() && schema.names_pair() => {
                return Err(format!(
                    "is plain text, with no field {}; leave out the field flags",
                    quoted(schema.prompt)
                ));
            }
            _ if record.is_prose() => {
                [TEXT_FIELD, CHUNK].into_iter().for_each(|setting| record.heed(setting));
                Answered::Right(Transcript::Text {
                    text: record.take_text("text")?.unwrap_or_default(),
                    is_chunked: true,
                })
            }
            _ => {
                let own = schema.refuse_preferences(record).and_then(|()| schema.transcript(record))?;
                schema.take_harmless_marks(record);
                Answered::Right(own)
            }
        };
        if !matches!(answered, Answered::Right(Transcript::Text { .. } | Transcript::Tokens { .. })) {
            schema.refuse_unused_context(record)?;
        }
        Ok(answered)
    }

    fn encode(
        &self,
        answered: &Answered,
        encoder: &Encoder<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Example<Verdict>>> {
        let [chosen, rejected] = match answered {
            Answered::Right(own) => {
                // Each chunk of a text counts as a record.
                let continues = !matches!(own, Transcript::Text { .. });
                let example = |sequence| Example { continues, ..Example::new([sequence], Verdict::Right) };
                return Ok(encoder.continuations(own, warnings)?.into_iter().map(example).collect());
            }
            Answered::Marked(own, is_good) => {
                return Ok(vec![Example::new([encoder.judged_answer(own, warnings)?], Verdict::IsGood(*is_good))]);
            }
            Answered::Pair([chosen, rejected]) => {
                [encoder.judged_answer(chosen, warnings)?, encoder.judged_answer(rejected, warnings)?]
            }
        };
        let is_whole = !(chosen.ids.is_empty() || rejected.ids.is_empty());
        if is_whole && chosen.ids() == rejected.ids() {
            warnings.push("the chosen and the rejected answer have the same tokens, so they teach nothing".to_owned());
        }
        let example = Example::new([chosen, rejected], Verdict::FirstIsBetter);
        Ok(vec![if is_whole { example } else { Example { supervised: 0, ..example } }])
    }

    fn objection(&self, answered: &Answered, meaning: Meaning, name: &str) -> Option<String> {
        if let Answered::Right(own) = answered {
            return self.objection_to_right(own, meaning, name);
        }
        let why = match (meaning, self.records) {
            (Meaning::Rejected, Records::Marked) => {
                &format!("holds a rejected answer, which KTO does not use; pass {OBJECTIVE} dpo")
            }
            (Meaning::Label, Records::Marked) => {
                &format!("judges this answer too; {LABEL_FIELD} names the field to go by")
            }
            // Such a field often says which of the two answers won.
            (Meaning::Label, _) => "labels this pair, but DPO always prefers \"chosen\"; put the better answer there",
            _ => return None,
        };
        Some(why.to_owned())
    }

    fn cut_advice(&self) -> String {
        let advice = format!("; if it is a \"text\" record, {CHUNK} trains it whole");
        if self.records == Records::Supervised { advice } else { String::new() }
    }
}

impl Answering<'_> {
    fn objection_to_right(&self, kind: &Transcript, meaning: Meaning, name: &str) -> Option<String> {
        let (is_text, name) = (matches!(kind, Transcript::Text { .. } | Transcript::Tokens { .. }), shell_word(name));
        let learn = |task| {
            let learn = format!("pass {TASK} {task} {LABEL_FIELD} {name} to learn it, or {OBJECTIVE} sft for the text");
            (self.schema.options.objective != Some(Objective::Sft)).then(|| format!("would be left out; {learn}"))
        };
        match meaning {
            Meaning::Label | Meaning::Class if is_text => learn("classify"),
            Meaning::Score if is_text => learn("regress"),
            Meaning::Label => Some(format!(
                "labels this answer, which would be learnt as a right one; if it tells good answers from bad ones, \
                 pass {OBJECTIVE} kto {LABEL_FIELD} {name}"
            )),
            Meaning::Score => Some(
                "rates this answer, but all would be learnt alike; add a \"label\" of good or bad, or keep only the good ones"
                    .to_owned(),
            ),
            Meaning::Rejected => {
                Some(format!("holds an answer to learn against; call it \"rejected\", and pass {OBJECTIVE} dpo"))
            }
            _ => None,
        }
    }
}

/// To say nothing is an answer that can be judged.
fn with_blank_answer(mut kind: Transcript) -> Transcript {
    if let Transcript::Chat(chat) | Transcript::Instruction(chat) = &mut kind
        && let Some(last) = chat.messages.last_mut().filter(|last| last.role() == "assistant")
    {
        last.is_supervised |= last.text().trim().is_empty();
    }
    kind
}
