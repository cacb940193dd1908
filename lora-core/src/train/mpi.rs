//! The collective operations of a cluster, on MPI.

use std::fmt::{self, Debug};
use std::sync::atomic::{AtomicBool, Ordering};

use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};

use crate::error::{Error, Result};

/// What can be sent between ranks.
pub(super) trait Element: Equivalence + Copy + Default {}
impl<T: Equivalence + Copy + Default> Element for T {}

/// MPI counts in `i32`, and a sum needs a copy of its input: pieces keep both small.
const PIECE: usize = 1 << 20;

const WELL: u8 = 0;
const FAILED: u8 = 1;
const LEAVING: u8 = 2;

pub(super) struct World {
    /// Shuts MPI down when dropped. `None` where the program started MPI itself.
    _universe: Option<Universe>,
    /// A rank has left, so no collective operation can complete again.
    deserted: AtomicBool,
}

impl World {
    pub(super) fn is_started() -> bool {
        mpi::environment::is_initialized()
    }

    pub(super) fn join() -> Result<Self> {
        if mpi::environment::is_finalized() {
            return Err(Error::invalid("MPI cannot start twice; keep the first `Cluster` and clone it"));
        }
        let universe = mpi::initialize_with_threading(mpi::Threading::Funneled).map(|(universe, _)| universe);
        Ok(Self { _universe: universe, deserted: AtomicBool::new(false) })
    }

    pub(super) fn rank(&self) -> usize {
        SimpleCommunicator::world().rank() as usize
    }

    pub(super) fn size(&self) -> usize {
        SimpleCommunicator::world().size() as usize
    }

    pub(super) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        if self.deserted.load(Ordering::Relaxed) {
            return outcome.and(Err(Error::invalid("another rank has left the job")));
        }
        let statuses = self.exchange(if outcome.is_ok() { WELL } else { FAILED });
        if let Some(rank) = statuses.iter().position(|&status| status == LEAVING) {
            self.deserted.store(true, Ordering::Relaxed);
            return outcome.and(Err(Error::invalid(format!("rank {rank} left the job early; see its message"))));
        }
        let Some(rank) = statuses.iter().position(|&status| status == FAILED) else { return outcome };
        let mut message = outcome.as_ref().err().map(ToString::to_string).unwrap_or_default().into_bytes();
        self.broadcast(rank, &mut message);
        outcome.and(Err(Error::invalid(format!("rank {rank}: {}", String::from_utf8_lossy(&message)))))
    }

    pub(super) fn sum<T: Element>(&self, values: &mut [T]) {
        for piece in values.chunks_mut(PIECE) {
            let own = piece.to_vec();
            SimpleCommunicator::world().all_reduce_into(&own[..], piece, SystemOperation::sum());
        }
    }

    pub(super) fn broadcast<T: Element>(&self, from: usize, values: &mut Vec<T>) {
        let world = SimpleCommunicator::world();
        let root = world.process_at_rank(from as i32);
        let mut length = values.len() as u64;
        root.broadcast_into(&mut length);
        values.resize(length as usize, T::default());
        values.chunks_mut(PIECE).for_each(|piece| root.broadcast_into(piece));
    }

    fn exchange(&self, status: u8) -> Vec<u8> {
        let mut statuses = vec![WELL; self.size()];
        SimpleCommunicator::world().all_gather_into(&status, &mut statuses[..]);
        statuses
    }
}

impl Drop for World {
    /// A rank that returns early or panics meets the others at their next `agree`, which ends their wait.
    fn drop(&mut self) {
        if !self.deserted.load(Ordering::Relaxed) && !mpi::environment::is_finalized() {
            self.exchange(LEAVING);
        }
    }
}

impl Debug for World {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("World").finish_non_exhaustive()
    }
}
