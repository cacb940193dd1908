//! Regression: a number for each text, or pair of texts.

use candle_core::{DType, Tensor};
use lora_derive::task;

use super::classes::{Census, labels};
use super::text_fields::Names;
use super::{
    Batch, DataOptions, Decode, Encoder, Example, Input, Metric, Prediction, Preview, Source, Stats, TrainingTask,
    labelled_texts,
};
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::heads::Head;
use crate::network::{Loss, Scores};
use crate::records::values::{self, Refusal};
use crate::records::{Record, numbers};
use crate::setting::LABEL_FIELD;
use crate::terminal::quoted;

/// The square of a larger error would pass what f32 holds.
const LARGEST: f64 = 1e18;
/// What spreadsheets call the row that sums a column.
const TOTALS: [&str; 11] =
    ["total", "totals", "sum", "summe", "gesamt", "ergebnis", "totale", "totaal", "итого", "合计", "合計"];

#[derive(Debug)]
struct Regression;

#[task(id = "regress")]
impl TrainingTask for Regression {
    type Target = f32;

    const HEAD: Head = Head::NUMBER;
    const METRICS: &[Metric] = &[Metric::correlation("pearson"), Metric::correlation("spearman")];

    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<f32>>)> {
        let options = source.encoder.options;
        let census = Census::of_labels(source.files, &Names::new(options), options)?;
        census.check_decimal_marks().map_err(Error::invalid)?;
        let total = census.total();
        let target = |record: &Record<'_>, text: &str| match number(record, options, text)? {
            number if names_a_total(record, text) && total.is_some_and(|it| is_near(number.into(), it)) => {
                Err("this row is the total of the others, and no record; remove it".to_owned())
            }
            number => Ok(number),
        };
        Ok((Self, labelled_texts::examples(source, target)?))
    }

    fn loss(&self, batch: &Batch<'_, f32>) -> Result<Loss> {
        let given = batch.outputs()?.to_dtype(DType::F32)?.flatten_all()?;
        let wanted = Tensor::from_iter(batch.examples().map(|example| example.target), given.device())?;
        let outputs = given.to_vec1()?.into_iter().map(|value| vec![value]).collect();
        Ok(Loss::from((given - wanted)?.sqr()?.mean_all()?).outputs(outputs))
    }

    fn preview(&self, example: &Example<f32>, decode: Decode<'_>) -> Result<Preview> {
        labelled_texts::preview(example, &example.target.to_string(), decode)
    }

    fn score(&self, outputs: &[(&Example<f32>, &[f32])], scores: &mut Scores) -> Result<()> {
        add_correlations(outputs.iter().map(|(example, given)| (example.target, given[0])), scores);
        Ok(())
    }

    fn describe(&self, examples: &[&Example<f32>], stats: &Stats) -> String {
        let numbers = examples.iter().map(|example| example.target);
        let (least, most) = (numbers.clone().fold(f32::MAX, f32::min), numbers.fold(f32::MIN, f32::max));
        stats.with_details(&format!(" with targets from {least} to {most}"), "")
    }

    fn predict(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        labelled_texts::predict(batches, encoder, |logits| Prediction::of_value(logits[0]))
    }

    fn fingerprint(&self, example: &Example<f32>, hash: &mut Fnv) {
        example.add_to(hash, [example.target.to_bits()]);
    }
}

/// `input` is the field that the number belongs to.
fn number(record: &Record<'_>, options: &DataOptions, input: &str) -> Result<f32, Refusal> {
    number_in(record, labels::field(record.fields, options), input)
}

pub(super) fn number_in(record: &Record<'_>, name: &str, input: &str) -> Result<f32, Refusal> {
    let value = record.need(name, LABEL_FIELD, [input, name])?;
    let text = value.as_str().unwrap_or_default();
    match values::number(value).or_else(|| numbers::decimal(text, record.expects_decimal_commas())) {
        Some(number) if number.abs() < LARGEST => Ok(number as f32),
        _ if numbers::may_part_thousands(text, ',') => Err(format!(
            "{} is {}, whose comma may part thousands or be a decimal mark; write the numbers as 1234.5",
            quoted(name),
            quoted(text)
        )),
        _ => Err(format!(
            "{} is {}, but this task needs a number such as 3.5; correct it, or empty it to skip the record",
            quoted(name),
            values::describe(value)
        )),
    }
}

fn names_a_total(record: &Record<'_>, input: &str) -> bool {
    let text = record.peek(input).and_then(|text| text.as_str()).unwrap_or_default().to_lowercase();
    let words = Vec::from_iter(text.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty()));
    words.len() <= 2 && words.iter().any(|word| TOTALS.contains(word))
}

/// A spreadsheet sums the numbers before it rounds them for show.
fn is_near(number: f64, total: f64) -> bool {
    (number - total).abs() <= 0.01 * total.abs()
}

/// Adds Pearson's and Spearman's correlation between what is wanted and what was given.
pub(super) fn add_correlations(pairs: impl Iterator<Item = (f32, f32)>, scores: &mut Scores) {
    let sides: [Vec<f64>; 2] =
        <(Vec<_>, Vec<_>)>::from_iter(pairs.map(|(left, right)| (f64::from(left), f64::from(right)))).into();
    let both = [("pearson", correlation(&sides)), ("spearman", correlation(&sides.each_ref().map(|it| ranks(it))))];
    // Where either side is constant, there is none.
    let defined = both.into_iter().filter(|(_, value)| value.is_finite());
    scores.metrics.extend(defined.map(|(name, value)| (name.to_owned(), value)));
}

fn correlation(sides: &[Vec<f64>; 2]) -> f64 {
    let [left, right] = sides.each_ref().map(|values| {
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        Vec::from_iter(values.iter().map(|value| value - mean))
    });
    let dot = |left: &[f64], right: &[f64]| left.iter().zip(right).map(|(left, right)| left * right).sum::<f64>();
    dot(&left, &right) / (dot(&left, &left) * dot(&right, &right)).sqrt()
}

/// Equal values share the mean of their places.
fn ranks(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = |value: &f64| sorted.partition_point(|it| it < value) + sorted.partition_point(|it| it <= value);
    values.iter().map(|value| rank(value) as f64 / 2.0).collect()
}
