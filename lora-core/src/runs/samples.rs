//! The few records that a run's report shows the answers to.

use crate::checkpoint::Checkpoint;
use crate::config::{TaskName, Usage};
use crate::error::Result;
use crate::generate::{Answered, GenerateOptions, Generator};
use crate::heads::task_of_checkpoint;
use crate::model::LoraOps;
use crate::network::Model;
use crate::records::DataFiles;
use crate::tasks::{DataOptions, Dataset, Input, Inputs, Question, predict_inputs};
use crate::train::page::Samples;

const COUNT: usize = 4;
/// An answer may have twice the tokens of the longest reference, but so many at the least and at the most.
const ANSWER_TOKENS: [usize; 2] = [32, 128];

pub(crate) struct Probes {
    checkpoint: Checkpoint,
    asked: Asked,
    are_held_out: bool,
}

enum Asked {
    Questions(Inputs<Question>, Box<Usage>),
    /// With each record in words.
    Inputs(Inputs<Input>, Box<DataOptions>, Vec<String>),
}

impl Probes {
    /// The first records of `dataset`, which was read from `data`. Tokens, vectors and the like give nothing to show.
    pub(super) fn of(
        (dataset, data): (&Dataset, &DataFiles),
        (model, checkpoint): (&Model, &Checkpoint),
        reading: &DataOptions,
        are_held_out: bool,
    ) -> Option<Self> {
        let starts_record = |&index: &usize| index == 0 || dataset.record_of(index - 1) != dataset.record_of(index);
        let indices = Vec::from_iter((0..dataset.len()).filter(starts_record).take(COUNT));
        let records = Vec::from_iter(indices.iter().map(|&index| dataset.record_of(index)));
        let mut reading = reading.clone();
        reading.first_records = Some(records.last()? + 1);
        let asked = match model.task().decoder() {
            _ if !dataset.is_from_text() || model.task_name() == Some(TaskName::Embed) => return None,
            Some(_) => Asked::Questions(
                data.questions_for(model, &reading).ok()?.only(&records)?,
                dataset.usage().clone().for_records().into(),
            ),
            None => {
                let inputs = data.inputs_for(model, &reading).ok()?.only(&records)?;
                let previews = dataset.previews(indices.into_iter()).ok()?;
                Asked::Inputs(inputs, reading.into(), previews.into_iter().map(|it| it.text).collect())
            }
        };
        Some(Self { checkpoint: checkpoint.clone(), asked, are_held_out })
    }

    /// What `model` makes of them, and its base too unless that was never trained for the task.
    pub(super) fn samples(&self, model: &Model) -> Result<Samples> {
        let mut base = model.clone();
        base.disable_adapters()?;
        let is_trained = |task: TaskName| {
            task_of_checkpoint(&self.checkpoint).is_ok_and(|it| it.map(TaskName::like) == Some(task.like()))
        };
        let is_comparable = (base.labels(), base.vocab_size()) == (model.labels(), model.vocab_size())
            && model.task_name().is_none_or(is_trained);
        let models = [("The base", &base), ("The adapter", model)].into_iter().skip(usize::from(!is_comparable));
        let mut columns = Vec::new();
        match &self.asked {
            Asked::Questions(questions, usage) => {
                let (generator, [least, most]) = (Generator::new(&self.checkpoint)?, ANSWER_TOKENS);
                let room = generator.with_room_for(questions, GenerateOptions::default().max_tokens(least))?.max_tokens;
                let (options, all) = (GenerateOptions::default().max_tokens(room.min(most)), questions.inputs());
                columns.push(("Prompt", all.iter().map(Question::in_words).collect()));
                let references = all.iter().map(|it| it.reference().map(str::to_owned)).collect::<Option<_>>();
                columns.extend(references.map(|references| ("Reference", references)));
                for (heading, model) in models {
                    let answers =
                        generator.answer_questions(model, questions, (usage, &options), (None, ""), |_| ())?;
                    let text = |answer: Answered| answer.with_calls() + if answer.is_cut { "…" } else { "" };
                    columns.push((heading, (0..all.len()).map(|at| answers.get(at).map(text)).collect::<Result<_>>()?));
                }
            }
            Asked::Inputs(inputs, reading, records) => {
                columns.push(("Record", records.clone()));
                for (heading, model) in models {
                    let predictions = predict_inputs(model, &self.checkpoint, inputs.inputs(), reading, 1)?;
                    columns.push((heading, predictions.iter().map(|it| it.cells().join("  ")).collect()));
                }
            }
        }
        Ok(Samples { are_held_out: self.are_held_out, columns })
    }
}
