//! `lora sweep`.

use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use serde_json::{Value, json};

use super::output::Output;
use super::progress::Bar;
use super::{INTERRUPTED, train};
use crate::error::Result;
use crate::runs::{Sweep, Trial};
use crate::setting::DRY_RUN;
use crate::terminal::counted;
use crate::train::{Observer, Step};

const EXAMPLES: &str = "\
Examples:
  Search around the default rate:
  lora sweep --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --eval-split 0.1 --out best

  Six trials, and going on with them after a stop:
  lora sweep --model MODEL --data train.jsonl --eval-data dev.jsonl --lr 5e-4,1e-3,2e-3 --rank 16,64 --out best
  lora sweep --resume --out best";

/// Those of `train`, with lists for two of them.
#[derive(Debug)]
pub(super) struct Flags {
    run: train::Flags,
    rates: Vec<f64>,
    ranks: Vec<usize>,
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        let list = |id, flag| Arg::new(id).long(flag).value_delimiter(',').action(ArgAction::Append);
        let rates = list("RATES", "lr").value_parser(value_parser!(f64)).allow_negative_numbers(true);
        let ranks = list("RANKS", "rank").value_parser(value_parser!(usize));
        let command = command
            .arg(rates.help(
                "The peak learning rates to try [default: the run's; with no --rank, also 2 and 4 times more and less]",
            ))
            .arg(ranks.help("The ranks to try [default: the run's]"));
        train::Flags::augment_args(command).after_help(EXAMPLES)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let rates = matches.get_many("RATES").into_iter().flatten().copied().collect();
        let ranks = matches.get_many("RANKS").into_iter().flatten().copied().collect();
        Ok(Self { run: train::Flags::from_arg_matches(matches)?, rates, ranks })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

pub(super) fn run(flags: Flags, output: &mut Output) -> Result<ExitCode> {
    if flags.run.given.is_given(DRY_RUN.name()) {
        return train::run(flags.run, output);
    }
    let sweep = Sweep::new(flags.run.spec()?, (&flags.rates, &flags.ranks), &|warning| output.warning(warning))?;
    train::describe(&sweep.run, output)?;
    let (out, keeps_best) = (sweep.out.clone(), sweep.run.job.trainer.settings().keep_best);
    let (total, way_to_ask) = (sweep.total_steps()?, train::way_to_ask(&sweep.run.job, &out));
    output.note("Plan", format!("{} of up to {}", counted(sweep.trials().len(), "trial"), counted(total, "step")));
    let bar = std::cell::RefCell::new(None);
    let swept = sweep.run(&mut TrialProgress { bar: &bar, output: *output }, |trial| {
        bar.take();
        let score = trial.eval_loss().map(|loss| format!("held-out loss {loss:.4} after step {}", trial.steps()));
        output.note(
            "Trial",
            format!("lr {:e}, rank {}: {}", trial.lr, trial.rank, score.as_deref().unwrap_or("diverged")),
        );
    });
    bar.take();
    let swept = swept?;

    let best = swept.best.map(|best| &swept.trials[best]);
    let json = json!({
        "out": out.display().to_string(),
        "runs": Vec::from_iter(swept.trials.iter().map(as_json)),
        "best": best.map(as_json),
        "interrupted": best.is_none(),
    });
    let Some(best) = best else {
        output.note("Stopped", format!("go on with --resume --out {}", crate::terminal::shell_word(&out)));
        return output.json(json).map(|()| ExitCode::from(INTERRUPTED));
    };
    output.result(table(&swept.trials, best), json)?;
    let has = |side: fn(&f64, &f64) -> bool| swept.trials.iter().any(|trial| side(&trial.lr, &best.lr));
    if has(f64::lt) != has(f64::gt) {
        let (end, beyond) = if has(f64::lt) { ("highest", 2.0) } else { ("lowest", 0.5) };
        output.note(
            "Advice",
            format!("the best rate is the {end} that was tried; --lr {:e} may be better", beyond * best.lr),
        );
    }
    swept.report.iter().for_each(|report| train::advise(report, keeps_best, output));
    output.note("Saved", format!("{}, with sweep.csv and sweep.svg", out.display()));
    output.note("Try", way_to_ask);
    Ok(ExitCode::SUCCESS)
}

fn as_json(trial: &Trial) -> Value {
    json!({ "lr": trial.lr, "rank": trial.rank, "eval_loss": trial.eval_loss(), "steps": trial.steps(), "outcome": trial.outcome() })
}

fn table(trials: &[Trial], best: &Trial) -> String {
    let row = |trial: &Trial| {
        let loss = trial.eval_loss().map(|loss| format!("{loss:.4}")).unwrap_or_default();
        let outcome = if trial == best { "best" } else { trial.outcome() };
        format!("\n{:>9}  {:>4}  {:>6}  {loss:>13}  {outcome}", format!("{:e}", trial.lr), trial.rank, trial.steps())
    };
    format!("       lr  rank   steps  held-out loss{}", String::from_iter(trials.iter().map(row)))
}

struct TrialProgress<'a> {
    bar: &'a std::cell::RefCell<Option<Bar>>,
    output: Output,
}

impl Observer for TrialProgress<'_> {
    fn started(&mut self, done: usize, total: usize, _: usize) {
        self.bar.borrow_mut().insert(Bar::new("Training", total, &self.output)).advance(done);
    }

    fn stepped(&mut self, _: &Step) {
        self.bar.borrow().iter().for_each(|bar| bar.advance(1));
    }
}
