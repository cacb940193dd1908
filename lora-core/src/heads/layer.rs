//! A classifier's head as it is loaded: the checkpoint's own, or a new one for the user's classes.

use std::collections::{BTreeMap, HashSet};

use candle_core::Tensor;
use candle_nn::{Linear, VarBuilder};
use rand::Rng;

use super::choice::task_of_checkpoint;
use super::ids::{ClassIds, unnamed};
use crate::checkpoint::LoadOptions;
use crate::config::TaskName;
use crate::error::{Error, Result};
use crate::model::{Conventions, heads};
use crate::registry::Loader;
use crate::setting::{ADAPTER, TASK};
use crate::terminal::listed;

/// The standard deviation with which transformers starts a new layer.
const NEW_WEIGHT_DEVIATION: f32 = 0.02;
const MAX_NEW_WEIGHTS: usize = 1 << 30;

impl Loader {
    /// The last layer of a classifier: the checkpoint's if it has the [`LoadOptions::labels`], or else a new one.
    ///
    /// It trains whole and is saved with the adapter, under the path that `vb` has.
    pub fn classifier(&mut self, features: usize, vb: VarBuilder<'_>) -> Result<Linear> {
        let vb = (self.head_task()?.head().layer)(self.checkpoint()).map_or(vb.clone(), |name| vb.root().pp(name));
        let layer = self.stored_or_new_classifier(features, &vb)?;
        self.save_whole(layer, &vb)
    }

    /// The same with no bias, as transformers puts it on a decoder's last token.
    pub fn score(&mut self, features: usize, vb: VarBuilder<'_>) -> Result<Linear> {
        let layer = self.stored_or_new_classifier(features, &vb)?;
        self.save_whole(Linear::new(layer.weight().clone(), None), &vb)
    }

    fn stored_or_new_classifier(&mut self, features: usize, vb: &VarBuilder<'_>) -> Result<Linear> {
        let (weight, task) = (format!("{}.weight", vb.prefix()), self.head_task()?);
        let stored = match self.other_task(&weight, task)? {
            None => self.stored_labels(&weight)?,
            Some(other) if self.options.labels.is_none() && !self.options.may_lack_head => {
                let fix = "`lora train` gives it a new head";
                return Err(self.checkpoint().error(format!("its head is for {other}, not for {TASK} {task}; {fix}")));
            }
            Some(_) => None,
        };
        let stored_layer = |classes| candle_nn::linear_b(features, classes, vb.contains_tensor("bias"), vb.clone());
        let LoadOptions { labels, class_names, numbers_are_rows, .. } = &self.options;
        let wanted = class_names.clone().or(labels.clone()).map(|classes| match task.head().outputs {
            Some(count) => stored.clone().filter(|names| names.len() == count).unwrap_or_else(|| unnamed(count)),
            None => classes,
        });
        let Some(wanted) = wanted else {
            let Some(stored) = stored else { return self.new_linear(features, task.head().outputs.unwrap_or(1)) };
            self.head.labels = stored;
            return Ok(stored_layer(self.head.labels.len())?);
        };
        // ImageNet has two classes called "crane".
        if stored.as_ref() == Some(&wanted) {
            self.head.labels = wanted;
            return Ok(stored_layer(self.head.labels.len())?);
        }
        if wanted.is_empty() || wanted.iter().collect::<HashSet<_>>().len() < wanted.len() {
            return Err(Error::invalid(format!("a classifier needs labels that differ, but got {wanted:?}")));
        }
        let stored = ClassIds::new(stored.unwrap_or_default());
        let (count, is_unnamed) = (stored.names().len(), stored.names() == unnamed(stored.names().len()));
        let is_own_row = |(label, row): (&String, u32)| label.parse::<u32>().is_ok() && stored.get(label) == Ok(row);
        // A tag's name says what an entity is, so a number alone is not taken for one.
        let may_number = is_unnamed || (*numbers_are_rows && task.like() != TaskName::Tag);
        let is_in_order =
            (is_unnamed && class_names.is_some()) || (may_number && wanted.iter().zip(0..).all(is_own_row));
        let rows: Option<Vec<u32>> = wanted.iter().map(|label| stored.named(label)).collect();
        let layer = match rows {
            Some(rows) => {
                let (layer, rows) = (stored_layer(count)?, Tensor::new(rows, vb.device())?);
                let pick = |tensor: &Tensor| tensor.contiguous()?.index_select(&rows, 0);
                Linear::new(pick(layer.weight())?, layer.bias().map(pick).transpose()?)
            }
            None if count == wanted.len() && is_in_order => stored_layer(count)?,
            None if count > 0 && labels.is_none() => {
                let (known, wanted) = (listed(stored.names()), listed(&wanted));
                return Err(self.checkpoint().error(format!("its head has the classes {known}, and not {wanted}")));
            }
            None => self.new_linear(features, wanted.len())?,
        };
        self.head.labels = wanted;
        Ok(layer)
    }

    /// A layer before the classifier that some checkpoints lack, such as a pooler.
    ///
    /// If this one does, the layer is new, trains whole and is saved with the adapter.
    pub fn linear_or_new(&mut self, inputs: usize, outputs: usize, vb: VarBuilder<'_>) -> Result<Linear> {
        if vb.contains_tensor("weight") {
            let layer = candle_nn::linear(inputs, outputs, vb.clone())?;
            if vb.prefix() == heads::PRE_CLASSIFIER {
                self.head = self.head.clone().classifier_head(heads::PRE_CLASSIFIER);
            }
            return Ok(layer);
        }
        let layer = self.new_linear(inputs, outputs)?;
        self.save_whole(layer, &vb)
    }

    pub(super) fn classifier_conventions(&self) -> Result<Conventions> {
        if !self.head.has_classifier() {
            let id = &self.architecture;
            return Err(Error::invalid(format!("architecture {id:?} must get its last layer from Loader::classifier")));
        }
        Ok(self.head.clone())
    }

    fn save_whole(&mut self, layer: Linear, vb: &VarBuilder<'_>) -> Result<Linear> {
        self.reads.record(&format!("{}.weight", vb.prefix()), layer.weight(), None)?;
        self.head = self.head.clone().classifier_head(heads::saved_module(&vb.prefix()));
        Ok(layer)
    }

    /// What the checkpoint's own head does, if it has the shape of a classifier's and another meaning.
    fn other_task(&self, weight: &str, wanted: TaskName) -> Result<Option<&'static str>> {
        let Some(&[rows, _]) = self.checkpoint().shape(weight) else { return Ok(None) };
        let of_tokens = task_of_checkpoint(self.checkpoint())?.filter(|own| own.like() == TaskName::Tag);
        let (own, fits) = match rows {
            _ if of_tokens.is_some() => ("token classification", of_tokens == Some(wanted)),
            1 => ("a score of one logit, as in a reranker or a regression", wanted.like() == TaskName::Regress),
            _ => ("classification", !matches!(wanted.like(), TaskName::Tag | TaskName::Regress)),
        };
        Ok((!fits).then_some(own))
    }

    /// The names of the rows of the checkpoint's own head, if it has one.
    fn stored_labels(&self, weight: &str) -> Result<Option<Vec<String>>> {
        let Some(&[classes @ (1..), (1..)]) = self.checkpoint().shape(weight) else { return Ok(None) };
        let Some(mut names) = self.checkpoint().setting::<BTreeMap<String, String>>("id2label")? else {
            return Ok(Some(unnamed(classes)));
        };
        let labels: Option<Vec<String>> = (0..classes).map(|class| names.remove(&class.to_string())).collect();
        match labels {
            Some(labels) if names.is_empty() => Ok(Some(labels)),
            _ => Err(self.checkpoint().setting_error("id2label", format!("must name the {classes} rows of {weight}"))),
        }
    }

    fn new_linear(&mut self, inputs: usize, outputs: usize) -> Result<Linear> {
        let LoadOptions { device, dtype, labels, may_lack_head, .. } = &self.options;
        if labels.is_none() && !may_lack_head {
            let message =
                format!("has no classification head; train one with `lora train`, and pass the result as {ADAPTER}");
            return Err(self.checkpoint().error(message));
        }
        let count = inputs.checked_mul(outputs).filter(|&count| count <= MAX_NEW_WEIGHTS).ok_or_else(|| {
            self.checkpoint()
                .error(format!("a new layer of {outputs} x {inputs} passes the limit of {MAX_NEW_WEIGHTS} weights"))
        })?;
        let normal = (&mut self.rng).sample_iter::<f32, _>(rand_distr::StandardNormal);
        let values: Vec<f32> = normal.take(count).map(|value| value * NEW_WEIGHT_DEVIATION).collect();
        let weight = Tensor::from_vec(values, (outputs, inputs), device)?.to_dtype(*dtype)?;
        Ok(Linear::new(weight, Some(Tensor::zeros(outputs, *dtype, device)?)))
    }
}
