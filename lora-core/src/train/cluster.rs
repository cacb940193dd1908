//! The processes that train together.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::launch::Launch;
#[cfg(feature = "mpi")]
use super::mpi::{Element, World};
use crate::error::{Error, Result};
use crate::setting::OUT;

/// The processes of a data-parallel run, for [`Trainer::cluster`](super::Trainer::cluster).
///
/// Every rank runs the same program on the same data. They share out each step's batches and sum their gradients, and
/// rank 0 writes the files. When one rank fails, the trainer returns its message on all of them.
#[derive(Debug, Clone)]
pub struct Cluster {
    #[cfg(feature = "mpi")]
    world: Option<std::sync::Arc<World>>,
    rank: usize,
    size: usize,
}

#[cfg(not(feature = "mpi"))]
pub(super) trait Element {}
#[cfg(not(feature = "mpi"))]
impl<T> Element for T {}

impl Cluster {
    /// Joins the other processes that `mpirun` or `srun` started; a process started in another way is a cluster of one.
    ///
    /// Call it once, on the thread that trains. MPI shuts down when the last clone is dropped.
    ///
    /// # Errors
    /// If there are other processes that MPI cannot reach: each would train alone and write the same files.
    pub fn join() -> Result<Self> {
        let launch = Launch::current();
        let (company, launched) = (launch.company(), launch.size().map(|(_, size)| size));
        let refusal = |variable: &str, why: &str, fix: &str| {
            let count = launched.map_or_else(|| "several".to_owned(), |size| size.to_string());
            let apart = format!("{variable} says so; if each is a run of its own, with its own {OUT}, set PMI_SIZE=1");
            Error::invalid(format!("started as one of {count} MPI processes, but {why}; {fix}. {apart}"))
        };
        #[cfg(feature = "mpi")]
        if company.is_some() || World::is_started() {
            let world = World::join()?;
            let (rank, size) = (world.rank(), world.size());
            if let Some(variable) = company.filter(|_| launched.map_or(size == 1, |launched| launched != size)) {
                let fix =
                    "use the mpirun of the MPI library that this program was built with, or srun with its --mpi type";
                return Err(refusal(variable, &format!("MPI joined {size}"), fix));
            }
            return Ok(Self { world: Some(world.into()), rank, size });
        }
        company.map_or_else(
            || Ok(Self::alone()),
            |variable| Err(refusal(variable, "built without MPI", "build with `--features mpi`")),
        )
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn alone() -> Self {
        Self {
            #[cfg(feature = "mpi")]
            world: None,
            rank: 0,
            size: 1,
        }
    }

    /// This rank's share of `items`, each with its place in the whole.
    pub(super) fn share<I: Iterator>(&self, items: I) -> impl Iterator<Item = (usize, I::Item)> + use<I> {
        items.enumerate().skip(self.rank).step_by(self.size)
    }

    /// Waits for all ranks, and fails on all if it failed on one.
    ///
    /// Whatever can fail on one rank must pass through here before the next `sum` or `broadcast`, or the others would
    /// wait there for ever.
    pub(crate) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        #[cfg(feature = "mpi")]
        if let Some(world) = &self.world {
            return world.agree(outcome);
        }
        outcome
    }

    /// Replaces each value with its sum over the ranks.
    #[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
    pub(super) fn sum<T: Element>(&self, values: &mut [T]) {
        #[cfg(feature = "mpi")]
        if let Some(world) = &self.world {
            world.sum(values);
        }
    }

    /// Replaces `values`, and their number, with those of rank `root`.
    #[cfg_attr(not(feature = "mpi"), expect(unused_variables, clippy::ptr_arg))]
    pub(super) fn broadcast<T: Element>(&self, root: usize, values: &mut Vec<T>) {
        #[cfg(feature = "mpi")]
        if let Some(world) = &self.world {
            world.broadcast(root, values);
        }
    }

    /// The `value` of rank `root`.
    pub(super) fn broadcast_value<T: Serialize + DeserializeOwned>(&self, root: usize, value: &T) -> Result<T> {
        let mut bytes = serde_json::to_vec(value).unwrap_or_default();
        self.broadcast(root, &mut bytes);
        let value = serde_json::from_slice(&bytes);
        self.agree(value.map_err(|_| Error::invalid("the ranks run different versions of this program")))
    }

    /// Each rank's `value`, in their order.
    pub(super) fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        (0..self.size).map(|root| self.broadcast_value(root, value)).collect()
    }
}
