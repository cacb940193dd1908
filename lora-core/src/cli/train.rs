//! `lora train`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use serde_json::json;

use super::output::Output;
use super::table_flags::{typed, with_flags};
use super::{INTERRUPTED, conclude, eval, memory, program_name};
use crate::error::{Error, Result};
use crate::ops::Precision;
use crate::outputs::run_files::REPORT;
use crate::runs::{self, Checked, Job, RunSpec};
use crate::setting::KEEP_BEST;
use crate::tasks;
use crate::terminal::{counted, listed, shell_word};
use crate::train::{Cluster, Ending, Report, Trend};

const EXAMPLES: &str = "\
Examples:
  lora train --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --out my-adapter

  See what the model will be given, with other column names:
  lora train --model MODEL --data qa.csv \\
    --prompt-field question --completion-field answer --dry-run

  Classify images from photos/CLASS/*.jpg, keeping the adapter that scores best:
  lora train --model VISION_MODEL --data photos \\
    --eval-split 0.1 --keep-best --out my-adapter

  Go on from a supervised adapter with preferences, or with a reward:
  lora train --adapter my-adapter --data chosen-and-rejected.jsonl --out preferred
  lora train --adapter my-adapter --data prompts.jsonl --reward json --max-tokens 64 --out strict

  A long run in little memory, and going on with it after a stop:
  lora train --model MODEL --data train.jsonl --out run --quantize q4_0 --checkpointing
  lora train --resume --out run

  The same run at another rate:
  lora train --config run/run.toml --lr 1e-3 --out faster";
/// For a run that made the held-out loss no better.
const ADVICE: &str = "try a lower --lr, fewer steps or more data";

/// A flag for each setting of a run, and `--config`.
#[derive(Debug)]
pub(super) struct Flags {
    pub(super) given: RunSpec,
    config: Option<PathBuf>,
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new("config").long("config").value_name("FILE").value_parser(clap::value_parser!(PathBuf));
        with_flags(command, runs::rows())
            .arg(config.help("Take the settings from a run.toml; flags override it"))
            .mut_arg("model", |model| model.required_unless_present_any(["adapter", "config", "resume"]))
            .mut_arg("data", |data| data.required_unless_present_any(["config", "resume"]))
            .mut_arg("out", |out| out.required_unless_present_any(["dry-run", "config"]))
            .mut_arg("eval-split", |split| split.conflicts_with("eval-data"))
            .mut_arg("overwrite", |overwrite| overwrite.conflicts_with("resume"))
            .after_help(EXAMPLES)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self { given: RunSpec::of_words(|row| typed(matches, row)), config: matches.get_one("config").cloned() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Flags {
    pub(super) fn spec(self) -> Result<RunSpec> {
        let Some(path) = &self.config else { return Ok(self.given) };
        let spec = RunSpec::open(path)?.overridden_by(self.given);
        let has_aim = spec.is_given("out") || spec.is_given("dry-run");
        if has_aim {
            Ok(spec)
        } else {
            Err(Error::file(path, "lacks one of model, data and out; add it, or pass its flag"))
        }
    }
}

pub(super) fn run(flags: Flags, output: &mut Output) -> Result<ExitCode> {
    let cluster = Cluster::join()?;
    if cluster.rank() > 0 {
        output.silence();
    }
    // A failure is reported while the cluster stands, since `mpirun` may kill all ranks once one has exited.
    Ok(conclude(run_in(&cluster, flags, output), output))
}

fn run_in(cluster: &Cluster, flags: Flags, output: &Output) -> Result<ExitCode> {
    let mut run = Checked::new(cluster.agree(flags.spec())?, cluster, &|warning| output.warning(warning))?;
    if run.is_dry {
        return cluster.agree(show_dry_run(&run, output)).map(|()| ExitCode::SUCCESS);
    }
    cluster.agree(run.make_ready().and_then(|()| describe(&run, output)))?;
    // The tokenizer and the files are no longer needed.
    let mut job = { run }.job;
    let report = job.train_showing(output)?;
    sum_up(&job, &report, output)
}

fn show_dry_run(run: &Checked, output: &Output) -> Result<()> {
    let Job { trainer, dataset, held_out, rewards, .. } = &run.job;
    runs::examples(dataset, rewards, false)?;
    let (text, mut json) = eval::preview(dataset, held_out.as_ref(), &run.warnings)?;
    let (settings, steps) = (trainer.settings_for(dataset.len())?, trainer.total_steps(dataset.len())?);
    (json["lr"], json["steps"]) = (settings.lr.into(), steps.into());
    json["epochs"] = settings.epochs.map(f64::from).into();
    output.result(format!("{text}\nPlan: {} at a peak rate of {:e}", counted(steps, "step"), settings.lr), json)
}

pub(super) fn describe(
    Checked { job, files, loading, end_tokens, fitted, .. }: &Checked,
    output: &Output,
) -> Result<()> {
    let estimate = job.estimate(&files.checkpoint)?;
    job.describe(&files.checkpoint, output)?;
    if !end_tokens.is_empty() {
        output.note("End token", format!("{} is trained too, since the base never learnt it", listed(end_tokens)));
    }
    if loading.precision == Precision::Fast {
        output.note(
            "Precision",
            "fast, with matrix multiplications in 16-bit integers; --precision exact gives f32's numbers",
        );
    }
    fitted.iter().for_each(|fitted| output.note("Memory", fitted));
    let batch_size = job.trainer.micro_batch.unwrap_or(job.trainer.settings().batch_size);
    memory::report(&estimate, loading, batch_size, output);
    Ok(())
}

/// Says what `keeps_best` kept, where the held-out loss was heading, and what to do.
pub(super) fn advise(report: &Report, keeps_best: bool, output: &Output) {
    let kept = report.best().filter(|_| keeps_best);
    if let Some((step, loss)) = kept {
        output.note("Kept", format!("the adapter of step {step}, with held-out loss {loss:.4}"));
    }
    if kept.is_some_and(|(step, _)| step == 0) && report.eval_loss().is_some() {
        output.warning(format!("no step scored better than the start, so nothing of the training is kept; {ADVICE}"));
    }
    if let Some((loss, initial)) = kept.map(|(_, loss)| loss).or(report.eval_loss()).zip(report.initial_eval_loss())
        && initial < loss
    {
        output.warning(format!(
            "the held-out loss of {loss:.4} is worse than the {initial:.4} before training; {ADVICE}"
        ));
    }
    let (Some(trend), Some(last)) = (report.trend, report.eval_loss()) else { return };
    let said = match trend {
        Trend::Rising(step, lowest) => {
            let fix = if keeps_best {
                format!("--steps {step} would save the rest")
            } else {
                format!("pass {KEEP_BEST}, or --steps {step}")
            };
            format!("has turned upward, from {lowest:.4} after step {step} to {last:.4}, which is overfitting; {fix}")
        }
        Trend::Falling(step, before) => {
            let fix = format!("train longer, as with --steps {}", 2 * report.steps());
            format!("is still falling fast, from {before:.4} after step {step} to {last:.4}; {fix}")
        }
    };
    output.note("Advice", format!("the held-out loss {said}"));
}

fn sum_up(job: &Job, report: &Report, output: &Output) -> Result<ExitCode> {
    let out = job.trainer.out.as_deref().unwrap_or(Path::new("."));
    advise(report, job.trainer.settings().keep_best, output);
    match (report.ending(), report.steps()) {
        (Ending::Interrupted, 0) => {}
        (Ending::Interrupted, _) => {
            let how = if job.trainer.settings().overwrite { "put --resume for --overwrite" } else { "add --resume" };
            output.note("Saved", format!("{}; {how} to go on", out.display()));
        }
        _ => {
            output.note("Saved", format!("{}, with {REPORT}", out.display()));
            output.note("Try", way_to_ask(job, out));
        }
    }
    let is_interrupted = report.ending() == Ending::Interrupted;
    output.json(json!({
        "out": out.display().to_string(),
        "steps": report.steps(),
        "loss": report.loss(),
        "initial_eval_loss": report.initial_eval_loss(),
        "eval_loss": report.eval_loss(),
        "best_step": report.best().map(|(step, _)| step),
        "interrupted": is_interrupted,
    }))?;
    Ok(if is_interrupted { ExitCode::from(INTERRUPTED) } else { ExitCode::SUCCESS })
}

/// The command that asks the adapter in `out`.
pub(super) fn way_to_ask(job: &Job, out: &Path) -> String {
    let usage = job.dataset.usage();
    let (command, input) = tasks::way_to_ask(&job.model, usage.has_pairs);
    let has_columns = [&usage.prompt_field, &usage.text_field].into_iter().flatten().any(|it| it.contains(','));
    let input = if has_columns || usage.prompt_template.is_some() { "--data FILE".to_owned() } else { input };
    let input = match (usage.has_images && !input.starts_with("--data"), &usage.instruction) {
        (true, Some(_)) => "--image FILE".to_owned(),
        (true, None) => format!("--image FILE {input}"),
        _ => input,
    };
    format!("{} {command} --adapter {} {input}", shell_word(program_name()), shell_word(out))
}
