//! Memory for vector code: aligned, and written by many threads.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;

use crate::{Error, Result};

pub(super) const CACHE_LINE: usize = 64;

/// Values that start on a cache line. They begin as zeros, which take no RAM until they are written.
pub(super) struct Aligned<T> {
    bytes: Vec<u8>,
    length: usize,
    values: PhantomData<T>,
}

impl<T: Pod> Aligned<T> {
    pub fn zeroed(length: usize) -> Self {
        Aligned { bytes: vec![0; length * size_of::<T>() + CACHE_LINE], length, values: PhantomData }
    }

    /// For sizes that the user chose; `what` names the memory in the error.
    pub fn try_zeroed(length: usize, what: &str) -> Result<Self> {
        let bytes = length.saturating_mul(size_of::<T>());
        // Only an allocation that is not zeroed can fail softly.
        let mut trial = Vec::<u8>::new();
        if trial.try_reserve_exact(bytes.saturating_add(CACHE_LINE)).is_err() {
            return Err(Error::Device(format!("the system refused {} MiB of RAM for {what}", bytes >> 20)));
        }
        drop(std::hint::black_box(trial));
        Ok(Aligned::zeroed(length))
    }

    /// Sets the length. The values are then whatever an earlier use left, or zeros.
    pub fn reuse(&mut self, length: usize) -> &mut [T] {
        if length * size_of::<T>() + CACHE_LINE > self.bytes.len() {
            *self = Aligned::zeroed(length);
        }
        self.length = length;
        self
    }

    fn byte_range(&self) -> Range<usize> {
        let start = self.bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        start..start + self.length * size_of::<T>()
    }
}

impl<T: Pod> Default for Aligned<T> {
    fn default() -> Self {
        Aligned::zeroed(0)
    }
}

impl<T: Pod> Deref for Aligned<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.bytes[self.byte_range()])
    }
}

impl<T: Pod> DerefMut for Aligned<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        let range = self.byte_range();
        bytemuck::cast_slice_mut(&mut self.bytes[range])
    }
}

/// A slice of which each task writes its own parts.
pub(super) struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it hands out `&mut T` to threads, as sending the parts of a split slice would.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Disjoint { start: values.as_mut_ptr(), length: values.len(), borrow: PhantomData }
    }

    /// Panics if the part is not inside the slice.
    ///
    /// # Safety
    /// No other part that overlaps it may be in use at the same time.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, start: usize, length: usize) -> &mut [T] {
        assert!(start <= self.length && length <= self.length - start);
        // SAFETY: the part is inside the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}
