//! What an adapter must hold in each layer to turn a base into its fine-tuned copy.

use candle_core::{Device, Tensor};

use super::Energy;
use super::difference::{Checkpoints, Side};
use super::factors::squares;
use super::svd::LowRank;
use crate::adapter::contents::Layout;
use crate::config::LoraConfig;
use crate::error::Result;
use crate::layers::Kind;
use crate::model::{NamedLayer, layers};
use crate::network::Model;

/// If no more than one row in this many has changed, the rows are kept as they are.
const FEW_ROWS: usize = 16;

#[derive(Clone)]
pub(super) enum Change {
    Factors([Tensor; 2]),
    /// Some tokens, and their new rows.
    Rows(Vec<u32>, Tensor),
    Whole,
}

pub(super) struct Changes {
    /// In the order of the model's layers.
    pub(super) each: Vec<Option<Change>>,
    /// Whether any layer that is not saved whole has another bias.
    pub(super) has_biases: bool,
    /// Whether the embedding has changed, and the head with it.
    pub(super) stays_tied: bool,
    pub(super) energy: Energy,
}

impl Changes {
    /// `model` is the tuned one, of which only the layers' names are used.
    pub(super) fn find(model: &Model, checkpoints: &mut Checkpoints, config: &LoraConfig) -> Result<Self> {
        let (layers, has_classes) = (layers(model)?, !model.labels().is_empty());
        let mut changes = Self { each: Vec::new(), has_biases: false, stays_tied: false, energy: Energy::default() };
        let table = layers.iter().find(|named| named.layer.kind() == Kind::Embedding);
        let has_token_rows =
            |named: &NamedLayer| table.is_some_and(|table| table.path == named.path) || (named.head && !has_classes);
        let head = layers.iter().find(|named| named.head && named.layer.kind() == Kind::Linear && !has_classes);
        // Then a trained row of the embedding would reach the head too.
        let was_untied = match head.zip(table) {
            Some((head, table)) => !head.layer.is_tied_to(&table.layer) && !checkpoints.has_weight(Side::Base, head),
            None => false,
        };
        for (position, named) in layers.iter().enumerate() {
            let leader = layers[..position].iter().position(|earlier| earlier.layer.is_tied_to(&named.layer));
            let change = match leader {
                _ if model.facts().conventions.unused.contains(&named.path) => None,
                Some(leader) => changes.follow(leader, (&layers[leader], named), checkpoints)?,
                None if named.layer.kind().is_experts() => changes.of_experts(named, checkpoints, config)?,
                None => {
                    let mut base = checkpoints.tensor(Side::Base, named, "weight")?;
                    if let (None, true, Some(table)) = (&base, has_token_rows(named), table) {
                        base = checkpoints.tensor(Side::Base, table, "weight")?;
                    }
                    match (base, checkpoints.tensor(Side::Tuned, named, "weight")?) {
                        (_, None) => None,
                        (Some(base), Some(tuned)) if !(named.head && has_classes) => changes.of_weight(
                            named,
                            [base, tuned],
                            (has_token_rows(named), !was_untied),
                            checkpoints,
                            config,
                        )?,
                        _ => Some(Change::Whole),
                    }
                }
            };
            let biases = [Side::Base, Side::Tuned].map(|side| checkpoints.tensor(side, named, "bias"));
            if let [Some(base), Some(tuned)] = &biases.into_iter().collect::<Result<Vec<_>>>()?[..]
                && base.dims() == tuned.dims()
                && let Some(difference) = checkpoints.difference(&named.path, base, tuned)?
            {
                changes.keep_whole(&difference)?;
                changes.has_biases |= !matches!(change, Some(Change::Whole));
            }
            changes.each.push(change);
        }
        Ok(changes)
    }

    /// The change of a layer that shares the weight of an earlier one.
    fn follow(
        &mut self,
        leader: usize,
        (first, named): (&NamedLayer, &NamedLayer),
        checkpoints: &mut Checkpoints,
    ) -> Result<Option<Change>> {
        checkpoints.pass_over(named);
        let change = self.each[leader].clone().filter(|change| !matches!(change, Change::Rows(..)));
        self.stays_tied |= change.is_some() && named.head;
        Ok(match change {
            Some(Change::Factors([a, b])) if first.layer.kind() != named.layer.kind() => {
                Some(Change::Factors([b.t()?.contiguous()?, a.t()?.contiguous()?]))
            }
            other => other,
        })
    }

    fn of_weight(
        &mut self,
        named: &NamedLayer,
        [base, tuned]: [Tensor; 2],
        (has_token_rows, may_keep_rows): (bool, bool),
        checkpoints: &Checkpoints,
        config: &LoraConfig,
    ) -> Result<Option<Change>> {
        let (kind, known, rows) = (named.layer.kind(), base.dim(0)?, tuned.dim(0)?);
        let has_grown = has_token_rows && rows > known;
        let difference =
            checkpoints.difference(&named.path, &base, &tuned.narrow(0, 0, if has_grown { known } else { rows })?)?;
        drop(base);
        if has_token_rows && may_keep_rows {
            let mut ids = difference.as_ref().map_or(Ok(Vec::new()), changed_rows)?;
            if ids.len() * FEW_ROWS <= known && (has_grown || !ids.is_empty()) {
                difference.iter().try_for_each(|difference| self.keep_whole(difference))?;
                ids.extend(known as u32..rows as u32);
                let rows = tuned.index_select(&Tensor::new(&ids[..], &Device::Cpu)?, 0)?;
                return Ok(Some(Change::Rows(ids, rows)));
            }
        }
        drop(tuned);
        match difference {
            Some(difference) if !has_grown && kind.is_adaptable() && kind.groups() == 1 => {
                let (is_embedding, dims) = (kind == Kind::Embedding, difference.dims().to_vec());
                let (matrix, inputs) = if is_embedding {
                    (difference.t()?, &dims[..1])
                } else {
                    (difference.flatten_from(1)?, &dims[1..])
                };
                let layout = Layout {
                    is_embedding,
                    outputs: matrix.dim(0)?,
                    inputs: inputs.to_vec(),
                    groups: 1,
                    experts: 1,
                    is_parameter: false,
                };
                let nearest = self.nearest(&matrix, squares(&difference)?, config.rank)?;
                factors(named, &layout, &[nearest], config)
            }
            Some(difference) => self.keep_whole(&difference).map(|()| Some(Change::Whole)),
            None => Ok(has_grown.then_some(Change::Whole)),
        }
    }

    fn of_experts(
        &mut self,
        named: &NamedLayer,
        checkpoints: &mut Checkpoints,
        config: &LoraConfig,
    ) -> Result<Option<Change>> {
        let (base, tuned) = (checkpoints.experts(Side::Base, named)?, checkpoints.experts(Side::Tuned, named)?);
        let ((outputs, inputs), mut matrices, mut differs) = (tuned[0].dims2()?, Vec::new(), false);
        for (base, tuned) in base.iter().zip(&tuned) {
            let zeros = |dims| Tensor::zeros(dims, candle_core::DType::F32, &Device::Cpu);
            matrices.push(match checkpoints.difference(&named.path, base, tuned)?.inspect(|_| differs = true) {
                Some(difference) => self.nearest(&difference, squares(&difference)?, config.rank)?,
                None => LowRank { a: zeros((1, inputs))?, b: zeros((outputs, 1))? },
            });
        }
        let layout = Layout {
            is_embedding: false,
            outputs,
            inputs: vec![inputs],
            groups: 1,
            experts: matrices.len(),
            is_parameter: true,
        };
        if differs { factors(named, &layout, &matrices, config) } else { Ok(None) }
    }

    fn nearest(&mut self, matrix: &Tensor, squares: f64, rank: usize) -> Result<LowRank> {
        let nearest = LowRank::nearest(matrix, rank)?;
        self.energy.add(squares, nearest.squares()?);
        Ok(nearest)
    }

    fn keep_whole(&mut self, difference: &Tensor) -> Result<()> {
        squares(difference).map(|squares| self.energy.add(squares, squares))
    }
}

fn factors(named: &NamedLayer, layout: &Layout, matrices: &[LowRank], config: &LoraConfig) -> Result<Option<Change>> {
    let scale = config.scale(config.rank, config.alpha);
    layout.factors(&named.path, matrices, (config.rank, scale)).map(|factors| Some(Change::Factors(factors)))
}

fn changed_rows(difference: &Tensor) -> Result<Vec<u32>> {
    let is_changed = difference.ne(0.0)?.max(1)?.to_vec1::<u8>()?;
    Ok((0..).zip(is_changed).filter(|(_, is_changed)| *is_changed == 1).map(|(row, _)| row).collect())
}
