//! `lora eval`.

use std::collections::BTreeMap;

use clap::Args;
use serde_json::{Value, json};

use super::class_report;
use super::eval_text::Exam;
use super::flags::{DeviceFlags, With};
use super::generate_flags::GenerateFlags;
use super::job::note_settings;
use super::output::Output;
use super::progress::Bar;
use super::results::OutFlags;
use super::table_flags::FlagsOf;
use crate::checkpoint::Checkpoint;
use crate::config::{Format, Usage};
use crate::data::{DataFiles, DataOptions, Dataset, Objective};
use crate::error::{Error, Result};
use crate::generate::{Generator, writes_no_text};
use crate::model::LoraOps;
use crate::network::{ACCURACY, Confusion, MARGIN, Model, Task};
use crate::runs::{self, Numbers, Purpose, Rewards, Sources, examples};
use crate::tasks::Records;
use crate::terminal::counted;
use crate::tokenizer::Tokenizer;
use crate::train::{self, Evaluation, Reward};

const USUAL_BATCH: usize = 8;
const PREVIEWED_EXAMPLES: usize = 3;

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  lora eval --model HuggingFaceTB/SmolLM2-135M-Instruct --data test.jsonl
  lora eval --adapter my-adapter --data test.jsonl --generate --compare-base")]
#[command(mut_arg("out", |out| out.requires("generate")), mut_arg("data", |data| data.required(true)))]
#[command(mut_arg("model", |model| model.required_unless_present("adapter")))]
pub(super) struct Flags {
    #[command(flatten)]
    sources: FlagsOf<Sources>,
    /// Examples that go through the model at once [default: 8, and 16 while generating]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Also answer each record, and give exact match, ROUGE-L and BLEU, and for speech the word error rate
    #[arg(long)]
    generate: bool,
    /// Also score the model without the adapter, through its own chat template too
    #[arg(long, requires = "adapter")]
    compare_base: bool,
    #[command(flatten)]
    out: OutFlags,
    #[command(flatten)]
    generation: GenerateFlags,
    #[command(flatten)]
    purpose: FlagsOf<Purpose>,
    #[command(flatten)]
    reading: FlagsOf<DataOptions>,
    #[command(flatten)]
    rewards: FlagsOf<Rewards>,
    #[command(flatten)]
    numbers: FlagsOf<Numbers>,
    #[command(flatten)]
    device: DeviceFlags,
}

pub(super) fn run(flags: &Flags, output: &Output) -> Result<()> {
    let load_options = flags.device.load_options()?.task(flags.purpose.task).class_names(flags.purpose.classes());
    flags.device.warn_of_idle(output);
    let asking = flags.generate.then(|| flags.generation.options(flags.batch_size, output)).transpose()?;
    let (reading, rewards) = flags.rewards.parsed(flags.numbers.added_to(flags.reading.clone()), &flags.device)?;
    let is_sampled = reading.objective.is_some_and(|objective| objective.records() == Records::Sampled);
    let max_tokens = flags.generation.max_tokens.filter(|_| is_sampled);
    if !flags.generate && flags.generation != flags.generation.for_scoring(max_tokens) {
        output.warning("the flags of generation have no effect without --generate");
    }
    let data = DataFiles::open_held_out(&flags.sources.data)?;
    let (Sources { model, adapter, .. }, template) = (&*flags.sources, flags.purpose.chat_template.as_deref());
    let files = runs::open(model.as_deref(), adapter.as_deref(), template)?;
    let mut outputs = flags.generation.outputs();
    rewards.iter().for_each(|reward| reward.protect(&mut outputs));
    let file = if flags.purpose.dry_run { None } else { flags.out.claim(outputs, (&files, &load_options), &data)? };
    let data_options = reading
        .with(max_tokens, DataOptions::max_tokens)
        .with(flags.generation.system.as_ref(), DataOptions::system)
        .recalling(&files.usage(), &data);
    let model = runs::load_by(&files, load_options, &|warning| output.warning(warning), |registry, options| {
        files.load_for_scoring(registry, options, &data, &data_options)
    })?;
    if flags.generate && model.task().decoder().is_none() {
        return Err(Error::invalid(format!("{}; leave out --generate", writes_no_text(&model))));
    }
    let dataset = Dataset::from_files(&data, &model, &files.checkpoint, &data_options)?;
    let warnings = runs::data_warnings(&[&dataset], template.is_some());
    warnings.iter().for_each(|warning| output.warning(warning));
    if flags.purpose.dry_run {
        let (text, json) = preview(&dataset, None, &warnings)?;
        return output.result(text, json);
    }
    crate::ops::keep_freed_memory();
    note_settings(&dataset, output);
    output.note("Data", dataset.stats());
    let exam = |options| {
        let (generator, questions) = (Generator::new(&files.checkpoint)?, data.questions_for(&model, &data_options)?);
        let usage =
            data_options.usage_for(&model, &questions, &files.usage(), generator.tokenizer.has_chat_template())?;
        let limit = (options, flags.generation.max_tokens.is_some());
        Ok::<_, Error>((Exam::new(generator, questions, &usage, limit, file, output)?, usage))
    };
    let (mut exam, usage) = asking.map(exam).transpose()?.unzip();

    let base = flags.compare_base.then(|| base_of(&model, &files.checkpoint, output)).transpose()?;
    let is_trained_so = files.usage().objective == Some(dataset.objective().to_string());
    let reference = if is_trained_so { files.reference(&model)? } else { None }.map(|it| (it, files.usage().reference));
    let scorer = Scorer { rewards: &rewards, reference, batch_size: flags.batch_size.unwrap_or(USUAL_BATCH), output };
    let (mut text, mut json) = report(&model, &dataset, scorer.score(&model, &dataset)?);
    if let Some(exam) = &mut exam {
        text += &format!("\n{}", exam.score(&model, usage.as_slice(), &mut json, output)?.0);
    }
    if let Some(base) = base {
        // A base that knows only its chat template would lose to any adapter on plain prompts.
        let may_chat = dataset.usage().format == Some(Format::Completion)
            && Tokenizer::required(&files.checkpoint)?.has_chat_template();
        let as_chats = data_options.clone().for_chats(dataset.usage());
        let chats = may_chat.then(|| Dataset::from_files(&data, &base, &files.checkpoint, &as_chats));
        // Where the records cannot be chats, it is asked as the adapter is.
        let chats = chats.and_then(Result::ok);
        let (of_base, base_json) = scorer.score_base(&base, (&dataset, chats.as_ref()), exam.as_mut().zip(usage))?;
        (text, json["base"]) = (format!("With the adapter\n{text}\n\n{of_base}"), base_json);
    }
    if let Some(exam) = exam {
        exam.save(output)?;
        text += &exam.samples();
    }
    output.result(text, json)
}

fn base_of(model: &Model, checkpoint: &Checkpoint, output: &Output) -> Result<Model> {
    let mut base = model.clone();
    base.disable_adapters()?;
    if base.labels() != model.labels() || base.vocab_size() != model.vocab_size() {
        let why = "the base lacks this adapter's classes or tokens, so it has no score";
        return Err(Error::invalid(format!("{why}; leave out --compare-base")));
    }
    let own: BTreeMap<String, String> = checkpoint.setting("id2label")?.unwrap_or_default();
    if !model.labels().iter().all(|label| own.values().any(|name| name == label)) {
        output.warning("the base was never trained on these classes, so its score is that of chance");
    }
    Ok(base)
}

struct Scorer<'a> {
    rewards: &'a [Reward<'a>],
    /// That of the adapter's preferences, with the checksum that it remembers. Without it, the base is the reference.
    reference: Option<(Model, Option<String>)>,
    batch_size: usize,
    output: &'a Output,
}

impl Scorer<'_> {
    fn score(&self, model: &Model, dataset: &Dataset) -> Result<Evaluation> {
        let (bar, examples) =
            (Bar::new("Scoring", dataset.len(), self.output), examples(dataset, self.rewards, false)?);
        if let Some((reference, checksum)) = &self.reference
            && examples.refer_to(reference)?.is_some_and(|found| Some(found) != *checksum)
        {
            return Err(Error::invalid("the reference beside this adapter is another run's; copy that of its own run"));
        }
        let score = train::evaluate_with_progress(model, &examples, self.batch_size, |count| bar.advance(count))?;
        let why = "the loss is not finite (NaN or infinite); check the weights, the adapter and --dtype";
        if score.loss.is_finite() { Ok(score) } else { Err(Error::invalid(why)) }
    }

    /// The base at its best: in the adapter's format, or on the same records as `chats`.
    fn score_base(
        &self,
        base: &Model,
        (dataset, chats): (&Dataset, Option<&Dataset>),
        exam: Option<(&mut Exam, Usage)>,
    ) -> Result<(String, Value)> {
        let (mut score, mut scored) = (self.score(base, dataset)?, dataset);
        if let Some(chats) = chats.filter(|_| {
            dataset.objective().records() != Records::Pairs && dataset.objective().records() != Records::Marked
        }) && let other = self.score(base, chats)?
            && other.loss < score.loss
        {
            (score, scored) = (other, chats);
        }
        if self.reference.is_none() && score.scores.metrics.get(MARGIN) == Some(&0.0) {
            // Against itself it can only tie.
            score.scores.metrics.retain(|name, _| ![ACCURACY, MARGIN].contains(&name.as_str()));
        }
        let (mut text, mut json) = report(base, scored, score);
        let mut heading = "The base alone".to_owned();
        if let Some(format) = scored.usage().format_in_words() {
            heading += &format!(", in its best format: {format}");
            json["format"] = format.into();
        }
        if let Some((exam, usage)) = exam {
            let ways = Vec::from_iter(chats.map(|chats| chats.usage().clone()).into_iter().chain([usage]));
            let (scores, best) = exam.score(base, &ways, &mut json, self.output)?;
            text += &format!("\n{scores}");
            if let Some(format) = best.format_in_words() {
                heading.extend((json["format"] != format).then(|| format!("; for the answers, {format}")));
                json["asked"] = format.into();
            }
        }
        Ok((format!("{heading}\n{text}"), json))
    }
}

fn report(model: &Model, dataset: &Dataset, score: Evaluation) -> (String, Value) {
    let mut json = json!({ "loss": score.loss, "tokens": score.count });
    score.scores.metrics.iter().for_each(|(name, &value)| json[name] = value.into());
    let mut text = dataset.in_words(score.loss, &score.scores.metrics);
    if dataset.objective() == Objective::Sft && matches!(model.task(), Task::CausalLm(_) | Task::TextToText(_)) {
        text += &format!(", perplexity {:.2}", score.loss.exp());
    }
    text += &format!(" over {}", counted(score.count, dataset.unit()));
    if score.confusion != Confusion::default() {
        class_report::add_json(&mut json, &score.confusion, &model.labels());
        text += &format!("\n\n{}", class_report::text(&score.confusion, &model.labels()));
    }
    if !score.scores.classes.is_empty() {
        class_report::add_scores(&mut json, &score.scores.classes);
        score.scores.confusion.into_iter().for_each(|confusion| json["confusion"] = confusion);
        text += &format!("\n\n{}", class_report::scores(&score.scores.classes));
    }
    (text, json)
}

/// The result of `--dry-run`.
pub(super) fn preview(dataset: &Dataset, held_out: Option<&Dataset>, warnings: &[String]) -> Result<(String, Value)> {
    let (stats, examples) = (dataset.stats(), dataset.preview(PREVIEWED_EXAMPLES)?);
    let format = dataset.format_in_words();
    let said = format.as_ref().map(|format| format!("\nFormat: {format}")).unwrap_or_default();
    let apart = held_out.map(|held_out| format!("\nHeld out: {}", held_out.stats())).unwrap_or_default();
    let json = json!({
        "records": stats.records(),
        "tokens": stats.tokens(),
        "supervised": stats.supervised(),
        "cut": stats.cut(),
        "skipped": stats.skipped(),
        "held_out": held_out.map_or(0, |held_out| held_out.stats().records()),
        "format": format,
        "preview": examples,
        "examples": stats.examples(),
        "lost_tokens": stats.lost_tokens(),
        "warnings": warnings,
    });
    Ok((format!("{}\n\n{stats}{apart}{said}", examples.trim_end()), json))
}
