//! Records whose answers have been judged: two against each other, or one as good or bad.

use super::records::{Kind, Schema};
use crate::error::Result;
use crate::records::meaning::Meaning;
use crate::records::values::Refusal;
use crate::records::{Columns, DataFile, DataFiles, Place, Record};
use crate::setting::{LABEL_FIELD, OBJECTIVE};
use crate::tasks::objective::Objective;
use crate::tasks::options::DataOptions;
use crate::tasks::sequences::{Encoding, RecordReader, Sequence};

/// The objective that was asked for, or else the one that the records' fields call for.
pub(super) fn objective_of(files: &DataFiles, options: &DataOptions) -> Objective {
    let schema = Schema::new(options);
    options.objective.unwrap_or_else(|| match options.find_record(files, &schema, |_| true) {
        Some(first) if schema.is_preference(&Record::new(&first)) => Objective::Dpo,
        Some(first) if schema.has_bad_answers(files, &first) => Objective::Kto,
        _ => Objective::Sft,
    })
}

pub(super) enum Judged {
    /// The chosen answer and the rejected one.
    Pair([Kind; 2]),
    Marked(Kind, bool),
}

/// Each record gives one sequence. A pair's is its two, end to end, and its `extra` is where the second starts. A marked
/// answer's `extra` is 1 if it is good.
pub(super) struct Reader<'a> {
    pub(super) schema: Schema<'a>,
    pub(super) objective: Objective,
}

impl RecordReader for Reader<'_> {
    type Parsed = Judged;

    fn parse(&self, record: &Record<'_>, _: &DataFile, _: Place) -> Result<Judged, Refusal> {
        if self.objective == Objective::Dpo {
            let pair = self.schema.preference(record)?.map(with_blank_answer);
            return self.schema.refuse_unused_context(record).map(|()| Judged::Pair(pair));
        }
        let is_good = self.schema.mark(record)?;
        match self.schema.kind(record)? {
            Kind::Text { .. } | Kind::Tokens { .. } => {
                Err("KTO needs \"prompt\" and \"completion\", or \"messages\"".to_owned())
            }
            kind => {
                self.schema.refuse_unused_context(record)?;
                Ok(Judged::Marked(with_blank_answer(kind.with_last_answer_only(record)), is_good))
            }
        }
    }

    fn objection(&self, _: &Judged, meaning: Meaning, _: &str) -> Option<String> {
        let why = match (meaning, self.objective) {
            (Meaning::Rejected, Objective::Kto) => {
                &format!("holds a rejected answer, which KTO does not use; pass {OBJECTIVE} dpo")
            }
            (Meaning::Label, Objective::Kto) => {
                &format!("judges this answer too; {LABEL_FIELD} names the field to go by")
            }
            // Such a field often says which of the two answers won.
            (Meaning::Label, _) => "labels this pair, but DPO always prefers \"chosen\"; put the better answer there",
            _ => return None,
        };
        Some(why.to_owned())
    }

    fn encode(&self, encoding: &Encoding<'_>, judged: &Judged, doubts: &mut Vec<String>) -> Result<Vec<Sequence>> {
        let mut answer = |kind| self.schema.note(encoding, kind).and_then(|()| encoding.judged_answer(kind, doubts));
        let [chosen, rejected] = match judged {
            Judged::Marked(kind, is_good) => return Ok(vec![answer(kind)?.with_extra(vec![u32::from(*is_good)])]),
            Judged::Pair([chosen, rejected]) => [answer(chosen)?, answer(rejected)?],
        };
        let lost = chosen.lost + rejected.lost;
        if chosen.ids.is_empty() || rejected.ids.is_empty() {
            return Ok(vec![Sequence::new(Vec::new(), Vec::new(), lost)]);
        }
        if chosen.ids[..] == rejected.ids[..] {
            doubts.push("the chosen and the rejected answer have the same tokens, so they teach nothing".to_owned());
        }
        let (ids, targets) =
            ([&chosen.ids[..], &rejected.ids].concat(), [&chosen.targets[..], &rejected.targets].concat());
        Ok(vec![Sequence::new(ids, targets, lost).with_extra(vec![chosen.ids.len() as u32])])
    }
}

impl Columns for Reader<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        self.schema.is_wanted(name)
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        self.schema.make_a_record(names)
    }
}

/// To say nothing is an answer that can be judged.
fn with_blank_answer(mut kind: Kind) -> Kind {
    if let Kind::Chat(chat) | Kind::Instruction(chat) = &mut kind
        && let Some(last) = chat.messages.last_mut().filter(|last| last.role() == "assistant")
    {
        last.is_supervised |= last.text().trim().is_empty();
    }
    kind
}
