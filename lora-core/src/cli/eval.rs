//! `lora eval`.

use std::collections::BTreeMap;

use clap::Args;
use serde_json::{Value, json};

use super::eval_loss::{Scored, Scorer};
use super::eval_text::Exam;
use super::flags::{DeviceFlags, With};
use super::generate_flags::GenerateFlags;
use super::job::note_settings;
use super::output::Output;
use super::results::OutFlags;
use super::table_flags::FlagsOf;
use crate::adapter::TrainedRecords;
use crate::checkpoint::Checkpoint;
use crate::config::Format;
use crate::data::{DataFiles, DataOptions, Dataset};
use crate::error::{Error, Result};
use crate::generate::{Generator, writes_no_text};
use crate::model::LoraOps;
use crate::network::Model;
use crate::runs::{self, Numbers, Purpose, Rewards, Sources, TeacherFiles, Teaching};
use crate::tasks::Records;
use crate::tokenizer::Tokenizer;
use crate::train::intervals::Blocks;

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
    teaching: FlagsOf<Teaching>,
    #[command(flatten)]
    numbers: FlagsOf<Numbers>,
    #[command(flatten)]
    device: DeviceFlags,
}

pub(super) fn run(flags: &Flags, output: &Output) -> Result<()> {
    let mut load_options = flags.device.load_options()?.task(flags.purpose.task).class_names(flags.purpose.classes());
    flags.device.warn_of_idle(output);
    let asking = flags.generate.then(|| flags.generation.options(flags.batch_size, output)).transpose()?;
    let (reading, rewards) = flags.rewards.parsed(flags.numbers.added_to(flags.reading.clone()), &flags.device)?;
    let is_sampled = reading.objective.map_or(flags.teaching.teacher.is_some(), |it| it.records() == Records::Sampled);
    let max_tokens =
        flags.generation.max_tokens.filter(|_| is_sampled && !(flags.generate && flags.teaching.teacher.is_some()));
    if !flags.generate && flags.generation != flags.generation.for_scoring(max_tokens) {
        output.warning("the flags of generation have no effect without --generate");
    }
    let data = DataFiles::open_held_out(&flags.sources.data)?;
    let (Sources { model, adapter, .. }, template) = (&*flags.sources, flags.purpose.chat_template.as_deref());
    let files = runs::open(model.as_deref(), adapter.as_deref(), template)?;
    let teacher = flags.teaching.open(&files, &mut load_options)?;
    let mut outputs = flags.generation.outputs();
    teacher.iter().for_each(|teacher| teacher.protect(&mut outputs));
    rewards.iter().for_each(|reward| reward.protect(&mut outputs));
    let file = if flags.purpose.dry_run { None } else { flags.out.claim(outputs, (&files, &load_options), &data)? };
    let data_options = reading
        .with(max_tokens, DataOptions::max_tokens)
        .with(flags.generation.system.as_ref(), DataOptions::system)
        .recalling(&TeacherFiles::usage(teacher.as_ref(), &files), &data);
    let model = runs::load_by(&files, load_options, &|warning| output.warning(warning), |registry, options| {
        files.load_for_scoring(registry, options, &data, &data_options)
    })?;
    let warn = |warning: &str| output.warning(warning);
    let data_options =
        teacher.iter().try_fold(data_options, |reading, teacher| teacher.teaching(reading, false, &warn))?;
    if flags.generate && model.task().decoder().is_none() {
        return Err(Error::invalid(format!("{}; leave out --generate", writes_no_text(&model))));
    }
    let dataset = Dataset::from_files(&data, &model, &files.checkpoint, &data_options)?;
    let mut warnings = runs::data_warnings(&[&dataset], template.is_some());
    let trained = adapter.as_deref().filter(|_| !flags.sources.allow_overlap).map(TrainedRecords::of).transpose()?;
    let (dataset, left_out, warning) = dataset.without(&trained.unwrap_or_default());
    let dataset = dataset.for_scoring(&model)?;
    warnings.extend(warning);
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
    let blocks = Blocks::of_examples(&dataset, scorer.batch_size)?;
    let of_questions = Blocks::of(dataset.groups()).of_records(&dataset);
    let mut own = scorer.score(&model, &dataset, &blocks, false)?;
    if left_out > 0 {
        own.json["left_out"] = left_out.into();
    }
    if let Some(exam) = &mut exam {
        exam.score(&model, (usage.as_slice(), &of_questions), &mut own, output)?;
    }
    let Scored { mut text, mut json, sampled, .. } = own;
    if let Some(base) = base {
        // A base that knows only its chat template would lose to any adapter on plain prompts.
        let may_chat = dataset.usage().format == Some(Format::Completion)
            && Tokenizer::required(&files.checkpoint)?.has_chat_template();
        let as_chats = data_options.clone().for_chats(dataset.usage());
        let chats = may_chat.then(|| Dataset::from_files(&data, &base, &files.checkpoint, &as_chats));
        // Where the records cannot be chats, it is asked as the adapter is.
        let chats = chats.and_then(Result::ok);
        let (mut of_base, scored) = scorer.score_base(&base, (&dataset, chats.as_ref()), &blocks)?;
        let mut heading = "The base alone".to_owned();
        if let Some(format) = scored.usage().format_in_words() {
            heading += &format!(", in its best format: {format}");
            of_base.json["format"] = format.into();
        }
        if let Some((exam, usage)) = exam.as_mut().zip(usage) {
            let ways = Vec::from_iter(chats.map(|chats| chats.usage().clone()).into_iter().chain([usage]));
            if let Some(format) = exam.score(&base, (&ways, &of_questions), &mut of_base, output)?.format_in_words() {
                heading.extend((of_base.json["format"] != format).then(|| format!("; for the answers, {format}")));
                of_base.json["asked"] = format.into();
            }
        }
        text = format!("With the adapter\n{text}\n\n{heading}\n{}", of_base.text);
        let differences =
            String::from_iter(sampled.iter().zip(&of_base.sampled).map(|(own, base)| own.differences(base, &mut json)));
        text.extend(
            (!differences.is_empty())
                .then(|| format!("\n\nThe adapter less the base, with 95% confidence intervals{differences}")),
        );
        json["base"] = of_base.json;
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
