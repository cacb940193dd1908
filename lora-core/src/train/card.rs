//! What a model card says of the run.

use super::examples::Examples;
use super::identity::{DATA, HELD_OUT_DATA, RunIdentity};
use super::metrics::StepRecord;
use super::state::Progress;
use super::trainer::Trainer;
use crate::adapter::Section;
use crate::config::{LoraConfig, Names};
use crate::network::Metrics;
use crate::setting::REWARD;

/// The adapter's own settings, which a card has from its config.
pub(super) fn adapter_section(config: &LoraConfig) -> Section {
    let targets = config.targets.as_ref().map(|targets| match targets {
        Names::List(names) => names.join(", "),
        Names::Regex(regex) => regex.clone(),
    });
    let rows = [
        ("rank", Some(config.rank.to_string())),
        ("alpha", Some(config.alpha.to_string())),
        ("dropout", config.dropout.map(|share| share.to_string())),
        ("target", targets),
        ("dora", config.dora.then(|| "on".to_owned())),
        ("rslora", config.rslora.then(|| "on".to_owned())),
    ];
    Section::new("Adapter", rows.into_iter().filter_map(|(name, value)| Some((name, value?))))
}

pub(super) fn sections<M: ?Sized>(
    trainer: &Trainer,
    examples: &Examples<'_, M>,
    identity: &RunIdentity,
    progress: &Progress,
    records: &[StepRecord],
) -> [Section; 3] {
    let counted = [("Training", DATA), ("Held out", HELD_OUT_DATA)].map(|(name, key)| Some((name, identity.get(key)?)));
    let data = match trainer.data_in_words.is_empty() {
        true => Section::new("Data", counted.into_iter().flatten()),
        false => Section::new("Data", trainer.data_in_words.clone()),
    };
    // A reward may name a user's files, or hold a key.
    let own = examples
        .settings
        .iter()
        .filter(|(it, _)| *it != REWARD)
        .map(|(it, value)| (it.name().to_owned(), value.clone()));
    let settings = trainer.settings_in_words().into_iter().chain(own);

    let kept = progress.best.filter(|_| trainer.settings.keep_best).map_or(progress.step, |(step, _)| step);
    let at_kept = records.iter().rfind(|record| record.step == kept);
    let mut scores = vec![("Steps".to_owned(), kept.to_string())];
    scores.extend(at_kept.map(|record| ("Last training loss".to_owned(), format!("{:.4}", record.loss))));
    let mut add = |when: &str, loss: Option<f64>, metrics: Metrics| {
        let named = loss.map(|loss| ("loss".to_owned(), loss)).into_iter().chain(metrics);
        scores.extend(named.map(|(name, value)| (format!("Held-out {name} {when}"), format!("{value:.4}"))));
    };
    add("before training", progress.initial_eval_loss, progress.initial_metrics.clone());
    if let Some(scored) = records.iter().rfind(|record| record.step <= kept && record.eval_loss.is_some()) {
        add(&format!("after step {}", scored.step), scored.eval_loss, scored.eval_metrics());
    }
    [data, Section::new("Training", settings), Section::new("Scores", scores)]
}
