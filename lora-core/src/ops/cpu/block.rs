//! A mutable rectangle of a matrix. Rectangles side by side interleave in memory, so a slice cannot be one.

use std::marker::PhantomData;
use std::ops::Range;

/// Exclusive access to `rows` runs of `columns` floats, `stride` apart.
pub(in crate::ops) struct Block<'a> {
    start: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a block is an exclusive borrow of floats, like the slice that it was cut from.
unsafe impl Send for Block<'_> {}

impl<'a> Block<'a> {
    pub(in crate::ops) fn new(data: &'a mut [f32], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(columns <= stride && (rows == 0 || (rows - 1) * stride + columns <= data.len()));
        Self { start: data.as_mut_ptr(), rows, columns, stride, borrow: PhantomData }
    }

    /// A block over the spare capacity of an empty vector.
    ///
    /// # Safety
    ///
    /// No element may be read, or lent by `row`, before it is written.
    pub(super) unsafe fn uninitialized(data: &'a mut Vec<f32>, rows: usize, columns: usize) -> Self {
        assert!(rows * columns <= data.capacity());
        Self { start: data.as_mut_ptr(), rows, columns, stride: columns, borrow: PhantomData }
    }

    pub(in crate::ops) fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn columns(&self) -> usize {
        self.columns
    }

    pub(super) fn stride(&self) -> usize {
        self.stride
    }

    pub(super) fn as_mut_ptr(&mut self) -> *mut f32 {
        self.start
    }

    #[inline(always)]
    pub(in crate::ops) fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row lies inside the block, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.columns) }
    }

    #[inline(always)]
    pub(super) fn write(&mut self, row: usize, column: usize, value: f32) {
        assert!(row < self.rows && column < self.columns);
        // SAFETY: the element lies inside the block, which is borrowed exclusively.
        unsafe { self.start.add(row * self.stride + column).write(value) };
    }

    #[inline(always)]
    pub(super) fn write_line<const N: usize>(&mut self, row: usize, column: usize, values: [f32; N]) {
        assert!(row < self.rows && column + N <= self.columns);
        // SAFETY: the elements lie inside the block, which is borrowed exclusively.
        unsafe { self.start.add(row * self.stride + column).cast::<[f32; N]>().write(values) };
    }

    pub(super) fn reborrow(&mut self) -> Block<'_> {
        Block { ..*self }
    }

    /// As much of a rectangle as lies inside this one.
    pub(super) fn part(&mut self, rows: &Range<usize>, columns: &Range<usize>) -> Block<'_> {
        let mut part = self.reborrow();
        part.take_rows(rows.start);
        part.take_columns(columns.start);
        part.take_rows(rows.len()).take_columns(columns.len())
    }

    /// Cuts off the first `count` rows, or all that are left.
    pub(in crate::ops) fn take_rows(&mut self, count: usize) -> Self {
        let rows = count.min(self.rows);
        let taken = Self { rows, ..*self };
        self.start = self.start.wrapping_add(rows * self.stride);
        self.rows -= rows;
        taken
    }

    /// Cuts off the first `count` columns, or all that are left.
    pub(in crate::ops) fn take_columns(&mut self, count: usize) -> Self {
        let columns = count.min(self.columns);
        let taken = Self { columns, ..*self };
        self.start = self.start.wrapping_add(columns);
        self.columns -= columns;
        taken
    }
}
