//! Which classes were taken for which.

use std::collections::{BTreeMap, BTreeSet};

/// How often a classifier gave each class to the examples of each class. Classes are the rows of its head.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Confusion {
    /// By the true class and then the given one.
    cells: BTreeMap<[usize; 2], usize>,
    /// For each class that occurs or was given: how many examples have it, and how many were given it.
    totals: BTreeMap<usize, [usize; 2]>,
}

/// How well one class is found. A share of nothing is 0, as in scikit-learn.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct ClassScore {
    /// The share of the examples given this class that have it.
    pub precision: f64,
    /// The share of the examples of this class that were given it.
    pub recall: f64,
    /// The harmonic mean of those two.
    pub f1: f64,
    /// How many examples have this class.
    pub count: usize,
}

impl ClassScore {
    /// From how many were rightly found, how many were found at all, and how many there are.
    pub(crate) fn new(right: usize, given: usize, count: usize) -> Self {
        let share = |whole: usize| right as f64 / whole.max(1) as f64;
        Self { precision: share(given), recall: share(count), f1: 2.0 * share(count + given), count }
    }
}

impl Confusion {
    pub(crate) fn add(&mut self, cell: [usize; 2], count: usize) {
        *self.cells.entry(cell).or_default() += count;
        (0..2).for_each(|side| self.totals.entry(cell[side]).or_default()[side] += count);
    }

    pub(crate) fn cells(&self) -> impl Iterator<Item = ([usize; 2], usize)> {
        self.cells.iter().map(|(&cell, &count)| (cell, count))
    }

    /// How many examples of the class `truth` were given the class `predicted`.
    pub fn count(&self, truth: usize, predicted: usize) -> usize {
        self.cells.get(&[truth, predicted]).copied().unwrap_or(0)
    }

    /// The scores of one class.
    pub fn class(&self, class: usize) -> ClassScore {
        let [count, given] = self.totals.get(&class).copied().unwrap_or_default();
        ClassScore::new(self.count(class, class), given, count)
    }

    /// The mean F1 of the classes that occur or were given, if there are any.
    pub(crate) fn macro_f1(&self) -> Option<f64> {
        let classes = self.classes();
        let sum: f64 = classes.iter().map(|&class| self.class(class).f1).sum();
        (!classes.is_empty()).then(|| sum / classes.len() as f64)
    }

    pub(crate) fn classes(&self) -> BTreeSet<usize> {
        self.totals.keys().copied().collect()
    }
}
