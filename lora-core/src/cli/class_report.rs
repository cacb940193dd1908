//! Each class's scores and the confusion matrix, as text and as JSON.

use serde_json::{Value, json};

use super::results::one_line;
use crate::network::{ClassScore, Confusion};

/// With more classes the matrix is too wide to read, and the commonest mistakes are listed instead.
const MOST_COLUMNS: usize = 12;
const LISTED_MISTAKES: usize = 10;
/// The matrix grows with the square of this, so past it the JSON lists the mistakes instead.
const MOST_MATRIX_CLASSES: usize = 1000;

/// Rows are true classes and columns predicted ones, both in the order of `labels`.
pub(super) fn add_json(json: &mut Value, confusion: &Confusion, labels: &[String]) {
    add_scores(
        json,
        &Vec::from_iter(labels.iter().enumerate().map(|(class, label)| (label.clone(), confusion.class(class)))),
    );
    if labels.len() > MOST_MATRIX_CLASSES {
        let mistake = |([truth, predicted], count): ([usize; 2], usize)| json!({ "true": labels[truth], "predicted": labels[predicted], "count": count });
        json["mistakes"] = mistakes(confusion).into_iter().map(mistake).collect();
        return;
    }
    let row = |truth| (0..labels.len()).map(|predicted| confusion.count(truth, predicted)).collect::<Value>();
    json["confusion"] = (0..labels.len()).map(row).collect();
}

/// The commonest first.
fn mistakes(confusion: &Confusion) -> Vec<([usize; 2], usize)> {
    let mut mistakes = Vec::from_iter(confusion.cells().filter(|([truth, predicted], _)| truth != predicted));
    mistakes.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    mistakes
}

pub(super) fn add_scores(json: &mut Value, classes: &[(String, ClassScore)]) {
    let entry = |(label, score): &(String, ClassScore)| {
        (
            label.clone(),
            json!({ "precision": score.precision, "recall": score.recall, "f1": score.f1, "count": score.count }),
        )
    };
    json["classes"] = classes.iter().map(entry).collect();
}

pub(super) fn scores(classes: &[(String, ClassScore)]) -> String {
    let mut rows = vec![["class", "precision", "recall", "f1", "count"].map(str::to_owned).to_vec()];
    for (label, score) in classes {
        let shares = [score.precision, score.recall, score.f1].map(|share| format!("{:.1}%", 100.0 * share));
        rows.push([one_line(label)].into_iter().chain(shares).chain([score.count.to_string()]).collect());
    }
    table(&rows)
}

pub(super) fn text(confusion: &Confusion, labels: &[String]) -> String {
    let (classes, name) = (confusion.classes(), |class: usize| one_line(&labels[class]));
    let scores = scores(&Vec::from_iter(classes.iter().map(|&class| (name(class), confusion.class(class)))));
    let mut cells = Vec::new();
    if classes.len() <= MOST_COLUMNS {
        cells.push(
            ["true \\ predicted".to_owned()].into_iter().chain(classes.iter().map(|&class| name(class))).collect(),
        );
        for &truth in &classes {
            let counts = classes.iter().map(|&predicted| confusion.count(truth, predicted).to_string());
            cells.push([name(truth)].into_iter().chain(counts).collect());
        }
    } else {
        cells.push(["true", "predicted", "count"].map(str::to_owned).to_vec());
        let row =
            |&([truth, predicted], count): &([usize; 2], usize)| vec![name(truth), name(predicted), count.to_string()];
        cells.extend(mistakes(confusion).iter().take(LISTED_MISTAKES).map(row));
    }
    format!("{scores}\n\n{}", table(&cells))
}

/// The first column stands to the left, and the others to the right.
fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let cell = |(column, (text, &width)): (usize, (&String, &usize))| {
        if column == 0 { format!("{text:width$}") } else { format!("  {text:>width$}") }
    };
    rows.iter().map(|row| row.iter().zip(&widths).enumerate().map(cell).collect()).collect::<Vec<String>>().join("\n")
}
