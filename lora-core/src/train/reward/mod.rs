//! What GRPO learns to get more of.

mod group;
mod model;
mod program;

use std::fmt::{self, Debug};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Map, Value};

use self::model::RewardModel;
use crate::checkpoint::LoadOptions;
use crate::error::{Error, Result};
use crate::generate::{Generation, ToolCall};
use crate::outputs::Outputs;
use crate::records::values;
use crate::setting::REWARD;
use crate::tasks::SampledPrompt;
use crate::terminal::quoted;

const USUAL_TIMEOUT: Duration = Duration::from_secs(60);

/// What a model wrote for a record's prompt.
#[derive(Debug)]
pub struct Answer<'a> {
    pub(super) prompt: &'a SampledPrompt,
    pub(super) generation: Generation,
}

impl Answer<'_> {
    /// The answer alone, without reasoning, tool calls or special tokens.
    pub fn text(&self) -> &str {
        self.generation.text()
    }

    /// What the model thought before that, if anything.
    pub fn reasoning(&self) -> Option<&str> {
        self.generation.reasoning()
    }

    /// Its calls to the record's tools.
    pub fn tool_calls(&self) -> &[ToolCall] {
        self.generation.tool_calls()
    }

    /// All fields of the record.
    pub fn record(&self) -> &Map<String, Value> {
        &self.prompt.record
    }

    /// The new tokens, with the one that ended them.
    pub fn ids(&self) -> Vec<u32> {
        self.generation.ids().iter().copied().chain(self.generation.stop).collect()
    }

    /// Whether it ran into the token limit.
    pub fn is_cut(&self) -> bool {
        self.generation.is_cut()
    }
}

type ScoreAll<'a> = Box<dyn Fn(&[Answer<'_>], Duration) -> Result<Vec<Option<f64>>> + 'a>;

/// Gives each answer a number, which is higher for a better one. Only its differences among a prompt's answers count.
pub struct Reward<'a> {
    /// As the user wrote it, if it was parsed.
    pub(super) spec: Option<String>,
    /// The field that every record must have.
    field: Option<String>,
    model: Option<Rc<RewardModel>>,
    timeout: Duration,
    score: ScoreAll<'a>,
}

impl<'a> Reward<'a> {
    /// Scores one answer at a time.
    pub fn new(score: impl Fn(&Answer<'_>) -> f64 + 'a) -> Self {
        Self::of_batch(move |answers| Ok(answers.iter().map(&score).collect()))
    }

    /// Scores all answers of a batch at once. An error stops the run, whose finished steps are saved.
    pub fn of_batch(score: impl Fn(&[Answer<'_>]) -> Result<Vec<f64>> + 'a) -> Self {
        Self::timed(move |answers, _| Ok(score(answers)?.into_iter().map(Some).collect()))
    }

    fn timed(score: impl Fn(&[Answer<'_>], Duration) -> Result<Vec<Option<f64>>> + 'a) -> Self {
        Self { spec: None, field: None, model: None, timeout: USUAL_TIMEOUT, score: Box::new(score) }
    }

    /// One of `equals:FIELD`, `regex:PATTERN`, `json`, `model:ADAPTER` and `program:COMMAND`, or the path of a program.
    /// The first three give 1 or 0, and ignore white space around the answer.
    pub fn parse(spec: &str) -> Result<Self> {
        Self::parse_for(spec, LoadOptions::default())
    }

    /// The same, with the options by which a reward model is loaded.
    pub(crate) fn parse_for(spec: &str, loading: LoadOptions) -> Result<Self> {
        let refused = |why: &dyn fmt::Display| Error::invalid(format!("{REWARD} {}: {why}", quoted(spec)));
        let running = |words: Vec<String>| Self::timed(move |answers, timeout| program::run(&words, answers, timeout));
        let reward = match spec.split_once(':').unwrap_or((spec, "")) {
            ("json", "") => {
                Self::new(|answer| serde_json::from_str::<serde::de::IgnoredAny>(answer.text()).is_ok().into())
            }
            ("equals", field) if !field.is_empty() => {
                let name = field.to_owned();
                let equals = move |answer: &Answer<'_>| {
                    expected(answer.record(), &name).is_some_and(|it| it.trim() == answer.text().trim())
                };
                Self { field: Some(field.to_owned()), ..Self::new(move |answer| equals(answer).into()) }
            }
            ("regex", pattern) if !pattern.is_empty() => {
                let regex = fancy_regex::Regex::new(pattern).map_err(|cause| refused(&cause))?;
                let matches = move |answer: &Answer<'_>| {
                    regex.is_match(answer.text().trim()).map(f64::from).map_err(Error::invalid)
                };
                Self::of_batch(move |answers| answers.iter().map(&matches).collect())
            }
            ("model", location) if !location.is_empty() => {
                let model = Rc::new(RewardModel::load(location.as_ref(), loading).map_err(|cause| refused(&cause))?);
                Self { model: Some(model.clone()), ..Self::timed(move |answers, _| model.score(answers)) }
            }
            ("program", command) => {
                let words = shlex::split(command).filter(|words| !words.is_empty());
                running(words.ok_or_else(|| refused(&"the command is empty, or has a quote that is not closed"))?)
            }
            _ if Path::new(spec).is_file() => running(vec![Path::new(".").join(spec).display().to_string()]),
            _ => {
                return Err(refused(
                    &"expected equals:FIELD, regex:PATTERN, json, model:ADAPTER, program:COMMAND or a program's path",
                ));
            }
        };
        Ok(Self { spec: Some(spec.to_owned()), ..reward })
    }

    /// How long a program may take for one batch. Default: a minute.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Keeps `outputs` off this reward's model, its program, and the files that its command names.
    pub(crate) fn protect(&self, outputs: &mut Outputs) {
        self.model.iter().for_each(|model| model.files.protect(outputs));
        let Some(spec) = &self.spec else { return };
        let words = spec.strip_prefix("program:").and_then(shlex::split).unwrap_or_else(|| vec![spec.clone()]);
        let named = words.iter().flat_map(|word| [&**word, word.split_once('=').unwrap_or_default().1]);
        outputs.protect(named.filter(|word| Path::new(word).is_file()), "a file of the reward's program");
    }

    fn name(&self) -> String {
        self.spec.as_ref().map_or_else(|| "a reward".to_owned(), |spec| format!("the reward {}", quoted(spec)))
    }

    pub(super) fn check(&self, prompt: &SampledPrompt) -> Result<()> {
        self.field.iter().find(|field| expected(&prompt.record, field).is_none()).map_or(Ok(()), |field| {
            Err(Error::invalid(format!(
                "{}: has no text or number in {}, which {} needs",
                prompt.place,
                quoted(field),
                self.name()
            )))
        })
    }

    /// `None` for an answer that it does not judge.
    pub(super) fn score(&self, answers: &[Answer<'_>]) -> Result<Vec<Option<f64>>> {
        let failed = |why: &dyn fmt::Display| Error::invalid(format!("{} failed: {why}", self.name()));
        let rewards = (self.score)(answers, self.timeout).map_err(|cause| failed(&cause))?;
        if rewards.len() != answers.len() {
            return Err(failed(&format_args!("it gave {} numbers for {} answers", rewards.len(), answers.len())));
        }
        let mut given = rewards.iter().zip(answers).filter_map(|(&reward, answer)| Some((reward?, answer)));
        match given.find(|&(reward, _)| !(reward as f32).is_finite()) {
            Some((reward, answer)) => Err(failed(&format_args!(
                "it gave {reward:e}, which is not finite in f32, for an answer to {}",
                answer.prompt.place
            ))),
            None => Ok(rewards),
        }
    }
}

fn expected(record: &Map<String, Value>, field: &str) -> Option<String> {
    values::text(field, values::present(record, field)?).ok()
}

impl Debug for Reward<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Reward").field("spec", &self.spec).finish_non_exhaustive()
    }
}
