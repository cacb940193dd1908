//! Giving each text, or pair of texts, a number. A reranker's one logit is such a number.

use super::labelled_texts::Head;
use crate::config::TaskName;
use crate::network::Metrics;

#[derive(Debug)]
pub(super) struct Number;

impl Head for Number {
    const TASK: TaskName = TaskName::Regress;
    const PROBLEM_TYPE: Option<&'static str> = Some("regression");

    fn describe_metrics(metrics: &Metrics) -> String {
        metrics.iter().map(|(name, correlation)| format!(", {name} {correlation:.4}")).collect()
    }
}

#[cfg(feature = "text")]
mod target {
    use candle_core::{DType, Tensor};

    use super::Number;
    use crate::error::{Error, Result};
    use crate::network::{Loss, Outcome, Verdict};
    use crate::records::values::{self, Refusal};
    use crate::records::{DataFile, DataFiles, Record, numbers};
    use crate::setting::LABEL_FIELD;
    use crate::tasks::classes::{Census, labels};
    use crate::tasks::labelled_texts::{Names, Target};
    use crate::tasks::prediction::Answer;
    use crate::tasks::{DataOptions, Prediction};
    use crate::terminal::quoted;

    /// The square of a larger error would pass what f32 holds.
    const LARGEST: f64 = 1e18;

    /// A target is the bits of an f32, and an outcome those of the target and of the model's number.
    impl Target for Number {
        fn classes_in(_: &DataFiles, _: &DataOptions) -> Result<Vec<String>> {
            Ok(Vec::new())
        }

        fn new(_: Vec<String>, files: Option<&DataFiles>, options: &DataOptions) -> Result<Self> {
            if let Some(files) = files {
                Census::of_labels(files, &Names::new(options), options)?
                    .check_decimal_marks()
                    .map_err(Error::invalid)?;
            }
            Ok(Self)
        }

        fn read(
            &self,
            record: &Record<'_>,
            file: &DataFile,
            options: &DataOptions,
            input: &str,
        ) -> Result<Vec<u32>, Refusal> {
            let name = labels::field(record.fields, options);
            let value = record.need(name, LABEL_FIELD, [input, name])?;
            let text = value.as_str().unwrap_or_default();
            match values::number(value).or_else(|| numbers::decimal(text, file.expects_decimal_commas())) {
                Some(number) if number.abs() < LARGEST => Ok(vec![(number as f32).to_bits()]),
                _ if numbers::may_part_thousands(text, ',') => Err(format!(
                    "{} is {}, whose comma may part thousands or be a decimal mark; write the numbers as 1234.5",
                    quoted(name),
                    quoted(text)
                )),
                _ => Err(format!(
                    "{} is {}, but a regression needs a number such as 3.5; correct it, or empty it to skip the record",
                    quoted(name),
                    values::describe(value)
                )),
            }
        }

        fn loss(&self, logits: &Tensor, targets: &[&[u32]]) -> Result<Loss> {
            let (given, targets) = (logits.to_dtype(DType::F32)?.reshape(targets.len())?, targets.concat());
            let wanted = Tensor::from_iter(targets.iter().copied().map(f32::from_bits), logits.device())?;
            let outcomes = targets.iter().zip(given.to_vec1::<f32>()?).map(|(&it, given)| vec![it, given.to_bits()]);
            Ok(Loss { outcomes: outcomes.collect(), ..(given - wanted)?.sqr()?.mean_all()?.into() })
        }

        fn judge(&self, outcomes: &[Outcome]) -> Verdict {
            let sides =
                [0, 1].map(|side| Vec::from_iter(outcomes.iter().map(|it| f64::from(f32::from_bits(it[side])))));
            let both =
                [("pearson", correlation(&sides)), ("spearman", correlation(&sides.each_ref().map(|it| ranks(it))))];
            // Where either side is constant, there is none.
            let defined = both.into_iter().filter(|(_, value)| value.is_finite());
            Verdict { metrics: defined.map(|(name, value)| (name.to_owned(), value)).collect(), ..Verdict::default() }
        }

        fn prediction(&self, logits: Vec<f32>) -> Prediction {
            Prediction::new(Answer::Value(logits[0]), logits)
        }

        fn show(&self, target: &[u32]) -> String {
            f32::from_bits(target[0]).to_string()
        }

        fn describe(&self, targets: &[&[u32]]) -> String {
            let numbers = targets.iter().map(|target| f32::from_bits(target[0]));
            format!(
                "with numbers from {} to {}",
                numbers.clone().fold(f32::MAX, f32::min),
                numbers.fold(f32::MIN, f32::max)
            )
        }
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
}
