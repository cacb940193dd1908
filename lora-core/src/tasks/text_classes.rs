//! Giving each text, or pair of texts, one class.

use super::classes::ClassIds;
use super::labelled_texts::Head;
use crate::config::TaskName;

#[derive(Debug)]
pub(super) struct OneClass(ClassIds);

impl Head for OneClass {
    const TASK: TaskName = TaskName::Classify;
    const PROBLEM_TYPE: Option<&'static str> = None;
}

#[cfg(feature = "text")]
mod target {
    use candle_core::Tensor;

    use super::{ClassIds, OneClass};
    use crate::error::Result;
    use crate::network::Loss;
    use crate::records::values::Refusal;
    use crate::records::{DataFile, DataFiles, Record};
    use crate::tasks::classes::{self, Census, labels};
    use crate::tasks::labelled_texts::{Names, Target};
    use crate::tasks::{DataOptions, Prediction};

    impl Target for OneClass {
        fn classes_in(files: &DataFiles, options: &DataOptions) -> Result<Vec<String>> {
            Ok(Census::of_labels(files, &Names::new(options), options)?.classes())
        }

        fn new(classes: Vec<String>, _: Option<&DataFiles>, _: &DataOptions) -> Result<Self> {
            Ok(Self(ClassIds::new(classes)))
        }

        fn read(
            &self,
            record: &Record<'_>,
            file: &DataFile,
            options: &DataOptions,
            input: &str,
        ) -> Result<Vec<u32>, Refusal> {
            Ok(vec![labels::class(record, file, options, input, &self.0)?])
        }

        fn loss(&self, logits: &Tensor, targets: &[&[u32]]) -> Result<Loss> {
            classes::loss(logits, targets.concat())
        }

        fn prediction(&self, logits: Vec<f32>) -> Prediction {
            classes::prediction(logits, self.0.names())
        }

        fn show(&self, target: &[u32]) -> String {
            self.0.name(target[0]).to_owned()
        }

        fn describe(&self, targets: &[&[u32]]) -> String {
            classes::describe_count(targets.concat().into_iter())
        }

        fn one_of(&self) -> Option<&ClassIds> {
            Some(&self.0)
        }
    }
}
