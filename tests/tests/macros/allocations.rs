//! A call that passes `#[shapes]` allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashMap;

use candle_core::{Result, Tensor};
use lora_core::prelude::*;
use lora_tests::random;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes on to the system allocator unchanged, and the counter needs no allocation of its own.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's guarantees are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's guarantees are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[shapes(ids = [batch, seq], mask = [_, seq], layers = [batch, 3], inputs["x"] = [batch, seq], rows = batch)]
fn check(
    ids: &Tensor,
    mask: Option<&Tensor>,
    layers: &[Tensor],
    inputs: &HashMap<&str, Tensor>,
    rows: usize,
) -> Result<()> {
    Ok(())
}

#[test]
fn a_passing_call_allocates_nothing() {
    let ids = random(&[2, 3], 0);
    let (layers, inputs) = ([ids.clone(), ids.clone()], HashMap::from([("x", ids.clone())]));
    let counted = |rows| {
        let before = ALLOCATIONS.get();
        (check(&ids, Some(&ids), &layers, &inputs, rows).is_ok(), ALLOCATIONS.get() - before)
    };
    assert_eq!(counted(2), (true, 0));
    // The message of a failing call shows that the counter counts.
    assert!(matches!(counted(3), (false, 1..)));
}
