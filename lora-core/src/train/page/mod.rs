//! `report.html`: one page on a run, which needs no other file and runs no script.

use std::collections::BTreeSet;
use std::path::Path;

use html_escape::encode_text;

use super::metrics::StepRecord;
use super::plot;
use super::state::Progress;
use crate::adapter::Section;
use crate::atomic;
use crate::checkpoint::read_text;
use crate::error::Result;
use crate::network::Metrics;
use crate::outputs::run_files::REPORT;

const MARK: &str = r#"<meta name="generator" content="lora">"#;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
const SHOWN_CHARACTERS: usize = 1500;

/// A few records, each with what the model makes of it.
#[derive(Debug)]
pub(crate) struct Samples {
    pub(crate) are_held_out: bool,
    /// Each heading, with a text for each record.
    pub(crate) columns: Vec<(&'static str, Vec<String>)>,
}

pub(super) struct Page<'a> {
    pub(super) base: Option<String>,
    /// What the model was before the first step.
    pub(super) start: &'static str,
    pub(super) sections: &'a [Section],
    pub(super) records: &'a [StepRecord],
    pub(super) progress: &'a Progress,
    /// The step and the held-out loss of the saved adapter, where that need not be the last.
    pub(super) kept: Option<(usize, f64)>,
    pub(super) samples: Option<Samples>,
}

impl Page<'_> {
    /// Writes it into `target`, for the run in `folder`.
    pub(super) fn write(&self, folder: &Path, target: &Path) -> Result<()> {
        if !may_replace(folder) {
            return Ok(());
        }
        self.samples.iter().try_for_each(|_| keep_from_uploads(folder))?;
        atomic::write(&target.join(REPORT), self.html())
    }

    fn html(&self) -> String {
        let title = self.base.as_ref().map_or("Training report".to_owned(), |base| format!("An adapter for {base}"));
        let of_section = |section: &Section| {
            let rows = section.rows.iter().map(|(name, value)| vec![name.clone(), value.clone()]);
            format!("<h2>{}</h2>\n{}", section.heading, table("", &[], rows))
        };
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n{MARK}\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
             <meta name=\"viewport\" content=\"width=device-width\">\n\
             <title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>\n{scores}{samples}{curves}{sections}</html>\n",
            title = encode_text(&title),
            style = include_str!("style.css"),
            scores = self.scores(),
            samples = self.samples.as_ref().map(Samples::html).unwrap_or_default(),
            curves = self.curves(),
            sections = String::from_iter(self.sections.iter().filter(|it| !it.rows.is_empty()).map(of_section)),
        )
    }

    fn scores(&self) -> String {
        let Some(initial) = self.progress.initial_eval_loss else {
            return "<p>Nothing was held out, so there are no scores.</p>\n".to_owned();
        };
        let last = self.kept.map_or(self.progress.step, |(step, _)| step);
        let scored = self.records.iter().rfind(|record| record.step <= last && record.eval_loss.is_some());
        let later = scored.map(|it| (format!("After step {}", it.step), it.eval_loss, it.eval_metrics()));
        let all: Vec<(String, Option<f64>, Metrics)> =
            [(self.start.to_owned(), Some(initial), self.progress.initial_metrics.clone())]
                .into_iter()
                .chain(later)
                .collect();
        let row = |name: &str, values: Vec<Option<f64>>| {
            let cells = values.into_iter().map(|value| value.map(|it| format!("{it:.4}")).unwrap_or_default());
            [name.to_owned()].into_iter().chain(cells).collect()
        };
        let names = BTreeSet::from_iter(all.iter().flat_map(|(.., metrics)| metrics.keys()));
        let metrics = names.into_iter().map(|name| row(name, all.iter().map(|it| it.2.get(name).copied()).collect()));
        let rows = [row("loss", all.iter().map(|it| it.1).collect())].into_iter().chain(metrics);
        let headings = Vec::from_iter([""].into_iter().chain(all.iter().map(|it| &*it.0)));
        format!("<h2>Held-out scores</h2>\n{}", table("", &headings, rows))
    }

    fn curves(&self) -> String {
        let curve = |title: &str, value: &dyn Fn(&StepRecord) -> Option<f64>| {
            let points = Vec::from_iter(self.records.iter().filter_map(|it| Some((it.step as f64, value(it)?))));
            if points.len() > 1 { plot::curve(&encode_text(title), points) } else { String::new() }
        };
        let names = BTreeSet::from_iter(self.records.iter().flat_map(|record| record.metrics.keys()));
        format!(
            "<h2>Curves</h2>\n{}<div class=\"curves\">\n{}{}{}</div>\n",
            plot::svg(self.records, self.progress.initial_eval_loss, self.kept),
            curve("Learning rate", &|record| Some(record.lr)),
            curve("Gradient norm", &|record| Some(record.grad_norm)),
            String::from_iter(names.into_iter().map(|name| curve(name, &|record| record.metrics.get(name).copied()))),
        )
    }
}

impl Samples {
    fn html(&self) -> String {
        let origin = if self.are_held_out { "held out" } else { "trained on, so they show only what was memorised" };
        let shortened = |text: &String| match text.trim().char_indices().nth(SHOWN_CHARACTERS) {
            Some((end, _)) => format!("{}…", &text.trim()[..end]),
            None => text.trim().to_owned(),
        };
        let count = self.columns.iter().map(|(_, texts)| texts.len()).min().unwrap_or(0);
        let rows = (0..count).map(|row| self.columns.iter().map(|(_, texts)| shortened(&texts[row])).collect());
        let headings = Vec::from_iter(self.columns.iter().map(|(heading, _)| *heading));
        format!("<h2>Samples</h2>\n<p>These records were {origin}.</p>\n{}", table("samples", &headings, rows))
    }
}

/// Every heading and cell is escaped here.
fn table(class: &str, headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let head = String::from_iter(headings.iter().map(|text| format!("<th>{}</th>", encode_text(text))));
    let cells = |row: Vec<String>| String::from_iter(row.iter().map(|text| format!("<td>{}</td>", encode_text(text))));
    let rows = [head].into_iter().chain(rows.map(cells)).filter(|row| !row.is_empty());
    format!("<table class=\"{class}\">\n{}</table>\n", String::from_iter(rows.map(|row| format!("<tr>{row}</tr>\n"))))
}

/// A page of the user's own stays.
pub(crate) fn may_replace(folder: &Path) -> bool {
    let path = folder.join(REPORT);
    path.symlink_metadata().is_err() || read_text(&path).is_ok_and(|text| text.contains(MARK))
}

/// Samples are the user's data, and the folder may be published. Git and the hub's uploads both obey this file.
pub(crate) fn keep_from_uploads(folder: &Path) -> Result<()> {
    let path = folder.join(".gitignore");
    if path.symlink_metadata().is_ok() { Ok(()) } else { atomic::write(&path, format!("/{REPORT}\n")) }
}
