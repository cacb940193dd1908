//! Extractive question answering: the span of a context that answers a question, or none.

mod records;
mod squad;
mod windows;

use std::sync::Arc;

use candle_core::{DType, Tensor};
use lora_core::Result;
use lora_core::declare::*;
use serde::Serialize;

use self::records::{Layout, Question};
use self::windows::{Guess, Window};

const STRIDE: Number =
    Number::new("doc-stride", 128.0, "The tokens that two windows of a context share").whole(0, usize::MAX);
const LONGEST: Number = Number::new("max-answer-length", 30.0, "The most tokens of an answer").whole(1, usize::MAX);
const NULL_THRESHOLD: Number = Number::new(
    "null-threshold",
    f64::INFINITY,
    "Give no answer where that scores this much above the best one; 0 if the data has questions with none",
);

#[derive(Debug)]
struct QuestionAnswering {
    longest: usize,
    null_threshold: f32,
}

/// One window of one question.
#[derive(Debug, Serialize)]
struct Span {
    /// The answer's first and last token. Both are 0 where the window lacks it.
    tokens: [usize; 2],
    #[serde(skip)]
    window: Window,
    #[serde(skip)]
    question: Arc<Question>,
}

#[task(id = "qa", before = ["embed"])]
impl TrainingTask for QuestionAnswering {
    type Target = Span;

    const HEAD: Head = Head::TAGS
        .outputs(2)
        .layer(|checkpoint| (checkpoint.model_type() != Some("modernbert")).then_some("qa_outputs"))
        .known_as("ForQuestionAnswering", "QUESTION_ANS");
    const UNIT: &str = "window";
    const METRICS: &[Metric] = &[Metric::share("exact_match"), Metric::share("f1")];
    const SETTINGS: &[Number] = &[STRIDE, LONGEST, NULL_THRESHOLD];
    const FIELDS: &[&str] = &records::FIELDS;

    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<Span>>)> {
        let encoder = source.encoder();
        let (layout, stride, longest) =
            (Layout::new(encoder.options()), encoder.setting(STRIDE)?, encoder.setting(LONGEST)?);
        source.limit_len(windows::USUAL_LENGTH);
        let examples = source.examples(&Questions { layout, stride: stride as usize })?;
        let may_lack = examples.iter().any(|example| example.target.question.answers.is_empty());
        let null_threshold = source.derive(NULL_THRESHOLD, if may_lack { 0.0 } else { f64::INFINITY })?;
        Ok((Self { longest: longest as usize, null_threshold: null_threshold as f32 }, examples))
    }

    fn loss(&self, batch: &Batch<'_, Span>) -> Result<Loss> {
        let sequences = Vec::from_iter(batch.examples().map(|example| &example.sequences()[0]));
        let (mut right, mut guesses) = (Vec::new(), Vec::new());
        for (logits, Example { target, .. }) in of_each(&batch.outputs()?, &sequences)?.iter().zip(batch.examples()) {
            let log_probs = candle_nn::ops::log_softmax(logits, 0)?;
            right.extend([log_probs.get(target.tokens[0])?.get(0)?, log_probs.get(target.tokens[1])?.get(1)?]);
            guesses.push(target.window.guess(&logits.to_vec2()?, self.longest).to_vec());
        }
        Ok(Loss::from(Tensor::stack(&right, 0)?.mean_all()?.neg()?).outputs(guesses))
    }

    fn preview(&self, example: &Example<Span>, decode: Decode<'_>) -> Result<Preview> {
        let (ids, [first, last]) = (example.sequences()[0].ids(), example.target.tokens);
        Ok(Preview::from(match last {
            0 => format!("{} ⟦no answer⟧", decode(ids)?),
            _ => format!("{} ⟦{}⟧ {}", decode(&ids[..first])?, decode(&ids[first..=last])?, decode(&ids[last + 1..])?),
        }))
    }

    fn score(&self, outputs: &[(&Example<Span>, &[f32])], scores: &mut Scores) -> Result<()> {
        let questions = Vec::from_iter(outputs.chunk_by(|_, (next, _)| next.continues()));
        let mut sums = [0.0; 2];
        for windows in &questions {
            let guesses = windows.iter().map(|(example, guess)| (&example.target.window, Guess::from_slice(guess)));
            let ((bytes, _), question) = (windows::answer(guesses, self.null_threshold), &windows[0].0.target.question);
            let [exact_match, f1] = squad::scores(&question.context[bytes], &question.answers);
            sums = [sums[0] + exact_match, sums[1] + f1];
        }
        let means = sums.map(|sum| sum / questions.len() as f64);
        scores.metrics.extend(["exact_match", "f1"].map(str::to_owned).into_iter().zip(means));
        Ok(())
    }

    fn describe(&self, examples: &[&Example<Span>], stats: &Stats) -> String {
        let lacks_answer =
            |example: &&&Example<Span>| !example.continues() && example.target.question.answers.is_empty();
        stats.with_details(&format!(", {} with no answer", examples.iter().filter(lacks_answer).count()), "")
    }

    fn recognises(record: &Fields, options: &DataOptions) -> bool {
        Layout::new(options).recognises(record)
    }

    fn inputs(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Input>> {
        let layout = Layout::new(options);
        Inputs::read(files, options, &layout, "question", |record| {
            layout.texts(record).map(|[question, context]| Input::new(&question, Some(&context)))
        })
    }

    fn predict(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        let [stride, longest, null_threshold] = [STRIDE, LONGEST, NULL_THRESHOLD].map(|number| encoder.setting(number));
        let (stride, longest, null_threshold) = (stride? as usize, longest? as usize, null_threshold? as f32);
        let predict = |(input, at_once): (&Input, usize)| {
            let alone = || lora_core::Error::invalid("a question needs its context, as the second text of a pair");
            let context = input.pair().ok_or_else(alone)?;
            let (all, mut guesses) = (windows::of(input.text(), context, stride, encoder)?, Vec::new());
            for some in all.chunks(at_once) {
                let sequences = Vec::from_iter(some.iter().map(|(sequence, _)| sequence));
                for (logits, (_, window)) in of_each(&encoder.outputs(&sequences)?, &sequences)?.iter().zip(some) {
                    guesses.push((window, window.guess(&logits.to_vec2()?, longest)));
                }
            }
            let (bytes, score) = windows::answer(guesses.into_iter(), null_threshold);
            let [start, end] = [bytes.start, bytes.end].map(|byte| context[..byte].chars().count());
            let fields = [
                ("answer", context[bytes].into()),
                ("start", start.into()),
                ("end", end.into()),
                ("score", score.into()),
            ];
            Ok(Prediction::of_fields(fields).having_lost(all[0].0.lost_tokens()))
        };
        batches.iter().flat_map(|batch| batch.iter().map(|input| (input, batch.len()))).map(predict).collect()
    }
}

/// The rows of `logits` that belong to each of `sequences`.
fn of_each(logits: &Tensor, sequences: &[&Sequence]) -> Result<Vec<Tensor>> {
    let (logits, mut end) = (logits.to_dtype(DType::F32)?, 0);
    let own = |sequence: &&Sequence| {
        end += sequence.ids().len();
        Ok(logits.narrow(0, end - sequence.ids().len(), sequence.ids().len())?)
    };
    sequences.iter().map(own).collect()
}

struct Questions<'a> {
    layout: Layout<'a>,
    stride: usize,
}

impl Reader for Questions<'_> {
    type Typed = Arc<Question>;
    type Target = Span;

    fn columns(&self) -> &dyn Columns {
        &self.layout
    }

    fn parse(&self, record: &Record<'_>) -> Result<Arc<Question>, Refusal> {
        self.layout.question(record).map(Arc::new)
    }

    fn encode(
        &self,
        question: &Arc<Question>,
        encoder: &Encoder<'_>,
        _: &mut Vec<String>,
    ) -> Result<Vec<Example<Span>>> {
        let example = |(sequence, window): (Sequence, Window)| {
            let tokens = question.bytes.clone().and_then(|bytes| window.tokens_of(bytes)).unwrap_or_default();
            Example::new([sequence], Span { tokens, window, question: question.clone() }).about([&*question.context])
        };
        Ok(windows::of(&question.text, &question.context, self.stride, encoder)?.into_iter().map(example).collect())
    }
}
