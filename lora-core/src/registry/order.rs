//! The order in which architectures are tried.

use super::ArchEntry;
use crate::error::{Error, Result};

/// Takes the entries in turn, and places ahead of each those that must come before it and are not placed yet.
pub(super) fn detection_order(entries: &[ArchEntry]) -> Result<Vec<usize>> {
    let mut order = Vec::with_capacity(entries.len());
    for index in 0..entries.len() {
        place(index, entries, &mut Vec::new(), &mut order)?;
    }
    Ok(order)
}

/// Each entry of `waiting` must come after the next one, and the last after `index`.
fn place(index: usize, entries: &[ArchEntry], waiting: &mut Vec<usize>, order: &mut Vec<usize>) -> Result<()> {
    if order.contains(&index) {
        return Ok(());
    }
    if let Some(start) = waiting.iter().position(|&other| other == index) {
        let cycle = std::iter::once(&index).chain(waiting[start..].iter().rev());
        let path: Vec<&str> = cycle.map(|&index| entries[index].id()).collect();
        return Err(Error::invalid(format!(
            "architectures must come before each other in a cycle: {}; take one of these out of its `before`",
            path.join(" -> ")
        )));
    }
    waiting.push(index);
    for (other, entry) in entries.iter().enumerate() {
        if entry.comes_before(entries[index].id()) {
            place(other, entries, waiting, order)?;
        }
    }
    waiting.pop();
    order.push(index);
    Ok(())
}
