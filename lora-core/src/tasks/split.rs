//! Keeps held-out records apart from those that are trained on.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::Dataset;
use crate::adapter::TrainedRecords;
use crate::error::{Error, Result};
use crate::setting::{ALLOW_OVERLAP, EVAL_DATA, EVAL_SPLIT};
use crate::terminal::counted;

impl Dataset {
    /// Holds out about a random `share` of the records, at least one. Those with one prompt, passage or image stay on
    /// one side. Returns the rest and then the held-out ones, each in file order.
    pub fn split(&self, share: f64, seed: u64) -> Result<(Self, Self)> {
        self.split_groups(share, seed, &self.group_of_each_record())
    }

    /// The same with each record by itself.
    pub(crate) fn split_by_record(&self, share: f64, seed: u64) -> Result<(Self, Self)> {
        self.split_groups(share, seed, &Vec::from_iter(0..self.record_spans().len()))
    }

    fn split_groups(&self, share: f64, seed: u64, group_of: &[usize]) -> Result<(Self, Self)> {
        if !(share > 0.0 && share < 1.0) {
            return Err(Error::setting(EVAL_SPLIT, format!("must be between 0 and 1, such as 0.1, not {share}")));
        }
        let records = group_of.len();
        if records < 2 {
            return Err(Error::setting(EVAL_SPLIT, "needs at least two records, but the data has one"));
        }
        let mut sizes = vec![0; records];
        group_of.iter().for_each(|&group| sizes[group] += 1);
        if sizes[0] == records {
            let fix = format!("pass {EVAL_DATA}, or {ALLOW_OVERLAP} to split by record");
            return Err(Error::setting(
                EVAL_SPLIT,
                format!("cannot part records that all share a prompt, a passage or an image; {fix}"),
            ));
        }
        // Sorting by raw draws, unlike rand's shuffle, gives the same split in every release of rand.
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut drawn = Vec::from_iter((0..records).map(|group| (rng.next_u64(), group)).filter(|it| sizes[it.1] > 0));
        drawn.sort_unstable();

        let wanted = ((records as f64 * share).round() as usize).clamp(1, records - 1);
        let (mut is_held_out, mut held_out) = (vec![false; records], 0);
        for &(_, group) in &drawn {
            let comes_nearer = sizes[group] < 2 * wanted.saturating_sub(held_out);
            if comes_nearer && held_out + sizes[group] < records {
                (is_held_out[group], held_out) = (true, held_out + sizes[group]);
            }
        }
        let smallest = drawn.iter().min_by_key(|(_, group)| sizes[*group]).filter(|_| held_out == 0);
        smallest.into_iter().for_each(|&(_, group)| is_held_out[group] = true);
        let part = |is_rest: bool| {
            let own =
                self.record_spans().into_iter().zip(group_of).filter(|(_, group)| is_held_out[**group] != is_rest);
            self.part(own.flat_map(|(span, _)| span), is_rest)
        };
        Ok((part(true), part(false)))
    }

    /// A hash of each record.
    pub(crate) fn record_hashes(&self) -> impl Iterator<Item = u64> {
        self.record_spans().into_iter().map(|span| self.fingerprint_of(span))
    }

    /// Without the records that were `trained` on, unless none would be left. Also gives how many it left out, and a warning.
    pub(crate) fn without(&self, trained: &TrainedRecords) -> (Self, usize, Option<String>) {
        let (spans, is_unseen) =
            (self.record_spans(), |&span: &&Range<usize>| !trained.has(self.fingerprint_of(span.clone())));
        let unseen = Vec::from_iter(spans.iter().filter(is_unseen).cloned());
        let (overlap, all) = (spans.len() - unseen.len(), counted(spans.len(), "held-out record"));
        if unseen.is_empty() {
            let warning =
                format!("the training data also has all of the {all}, so the score shows only what was memorised");
            return (self.clone(), 0, Some(warning));
        }
        let warning = format!("the training data also has {overlap} of the {all}; the score leaves those out");
        (self.part(unseen.into_iter().flatten(), true), overlap, (overlap > 0).then_some(warning))
    }

    /// The indices of the examples, in groups that share nothing with each other.
    pub(crate) fn groups(&self) -> Vec<Vec<usize>> {
        let mut groups = BTreeMap::<usize, Vec<usize>>::new();
        for (span, group) in self.record_spans().into_iter().zip(self.group_of_each_record()) {
            groups.entry(group).or_default().extend(span);
        }
        groups.into_values().collect()
    }

    /// How many records come before that of the example at `index`, in all files.
    pub(crate) fn record_of(&self, index: usize) -> usize {
        self.at(index).record
    }

    /// The examples of each record. Those of one chat stay together, or its held-out turns would be in the training prompts.
    fn record_spans(&self) -> Vec<Range<usize>> {
        let starts = Vec::from_iter((0..self.len()).filter(|&index| index == 0 || !self.at(index).continues));
        starts.iter().zip(starts[1..].iter().copied().chain([self.len()])).map(|(&start, end)| start..end).collect()
    }

    /// For each record, the first that a chain of shared subjects links it to.
    fn group_of_each_record(&self) -> Vec<usize> {
        fn first(links: &mut [usize], mut record: usize) -> usize {
            while links[record] != record {
                (links[record], record) = (links[links[record]], links[record]);
            }
            record
        }
        let spans = self.record_spans();
        let (mut links, mut owners) = (Vec::from_iter(0..spans.len()), HashMap::new());
        for (record, span) in spans.into_iter().enumerate() {
            for subject in span.flat_map(|index| self.at(index).subjects()) {
                let [own, other] = [record, *owners.entry(subject).or_insert(record)].map(|it| first(&mut links, it));
                links[own.max(other)] = own.min(other);
            }
        }
        (0..links.len()).map(|record| first(&mut links, record)).collect()
    }
}
