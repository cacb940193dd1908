//! The model that a student is distilled from.

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::LoraOps;
use crate::network::{Model, Task};
use crate::setting::TEACHER;
use crate::terminal::quoted;
use crate::tokenizer::Tokenizer;

#[derive(Debug)]
pub(crate) struct Teacher {
    pub(crate) model: Model,
    /// Where its tokenizer is.
    pub(crate) checkpoint: Checkpoint,
}

impl Teacher {
    pub(super) fn new(mut model: Model, checkpoint: &Checkpoint) -> Self {
        model.set_training(false);
        Self { model, checkpoint: checkpoint.clone() }
    }

    /// Refuses a student to whom its distribution would mean something else.
    pub(super) fn check_fits(&self, student: &Model, tokenizer: Option<&Tokenizer>) -> Result<()> {
        if let Some(other) = [&self.model, student].into_iter().find(|model| !matches!(model.task(), Task::CausalLm(_)))
        {
            let why = format!("is for two decoders that write text, but one of these models does {}", other.task());
            return Err(Error::setting(TEACHER, format!("{why}; {}", by_its_answers())));
        }
        let rows = [&self.model, student].map(|model| model.vocab_size().unwrap_or(0));
        // A head may have spare rows past the last token.
        let difference = match Tokenizer::from_checkpoint(&self.checkpoint)?.zip(tokenizer) {
            Some((own, other)) => (0..rows[0].max(rows[1]) as u32).find_map(|id| {
                let [own, other] = [&own, other].map(|tokenizer| tokenizer.inner().id_to_token(id));
                let shown = |token: &Option<String>| token.as_deref().map_or("no token".to_owned(), quoted);
                (own != other)
                    .then(|| format!("its id {id} is {}, and the student's is {}", shown(&own), shown(&other)))
            }),
            None => (rows[0] != rows[1]).then(|| format!("it has {}, and the student {}", rows[0], rows[1])),
        };
        difference.map_or(Ok(()), |difference| {
            Err(Error::setting(
                TEACHER,
                format!("has other tokens than the student: {difference}; {}", by_its_answers()),
            ))
        })
    }

    /// An image's tokens are laid out for the student.
    pub(super) fn check_sees_as(&self, student: &Model) -> Result<()> {
        let is_alike = self.model.vision().is_some() && self.model.architecture() == student.architecture();
        let why = format!("must see images as the student does, and so be of its architecture; {}", by_its_answers());
        if is_alike { Ok(()) } else { Err(Error::setting(TEACHER, why)) }
    }
}

fn by_its_answers() -> &'static str {
    "instead have it answer, with `lora generate --model TEACHER --data PROMPTS --out answers.jsonl`, and train on that file"
}
