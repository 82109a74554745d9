//! Pinned RAM that both the host and kernels reach. Each buffer has one writer, which its type names.
//!
//! A driver frees these when it is dropped, so whoever uses one keeps its driver.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::abi::Ptr;
use super::driver::Driver;
use crate::Result;

/// Null and empty by default.
#[derive(Clone, Copy)]
struct Region<T> {
    start: Ptr<T>,
    capacity: usize,
}

impl<T> Default for Region<T> {
    fn default() -> Self {
        Region { start: Ptr::default(), capacity: 0 }
    }
}

impl<T: Copy> Region<T> {
    fn allocate(driver: &dyn Driver, capacity: usize) -> Result<Self> {
        let start = Ptr::<T>::new(driver.allocate_pinned(capacity * size_of::<T>())?);
        Ok(Region { start, capacity })
    }

    fn first(self, count: usize) -> *mut T {
        assert!(count <= self.capacity, "{count} values are beyond a pinned buffer of {}", self.capacity);
        self.start.0 as *mut T
    }
}

/// What kernels write and the host reads. The host never has a mutable reference to it.
#[derive(Clone, Copy, Default)]
pub struct FromCard<T>(Region<T>);

impl<T: bytemuck::AnyBitPattern> FromCard<T> {
    pub fn allocate(driver: &dyn Driver, capacity: usize) -> Result<Self> {
        Region::allocate(driver, capacity).map(FromCard)
    }

    pub fn on_card(self) -> Ptr<T> {
        self.0.start
    }

    /// A copy of the first `count` values. If a kernel is writing them, some may be old and some new.
    pub fn read(self, count: usize) -> Vec<T> {
        let first = self.0.first(count);
        // SAFETY: each value is inside the buffer, any bits are a value, and a volatile read assumes nothing of other writers.
        let values = (0..count).map(|index| unsafe { first.add(index).read_volatile() }).collect();
        // A later look at the card's signals then tells whether the copy is whole.
        fence(Ordering::Acquire);
        values
    }

    /// The first `count` values, in place.
    ///
    /// # Safety
    /// No kernel that writes them is queued or running while the slice lives.
    pub unsafe fn view<'a>(self, count: usize) -> &'a [T] {
        // SAFETY: the values are inside the buffer, and the caller vouches that they do not change.
        unsafe { std::slice::from_raw_parts(self.0.first(count), count) }
    }
}

/// What the host writes and the card only reads.
#[derive(Clone, Copy, Default)]
pub struct ToCard<T>(Region<T>);

impl<T: Copy> ToCard<T> {
    pub fn allocate(driver: &dyn Driver, capacity: usize) -> Result<Self> {
        Region::allocate(driver, capacity).map(ToCard)
    }

    pub fn on_card(self) -> Ptr<T> {
        self.0.start
    }

    pub fn capacity(self) -> usize {
        self.0.capacity
    }

    /// Replaces the first values. A kernel that reads them meanwhile may find some old and some new.
    pub fn write(self, values: impl IntoIterator<Item = T>) {
        for (index, value) in values.into_iter().enumerate() {
            // SAFETY: `first` checks that the place is inside the buffer.
            unsafe { self.0.first(index + 1).add(index).write_volatile(value) };
        }
    }
}

impl ToCard<f32> {
    /// The first `count` values, to be made in place.
    ///
    /// # Safety
    /// Nothing else on the host uses the buffer while the slice lives, and no result that counts depends on the card's
    /// reading it meanwhile.
    pub unsafe fn fill<'a>(self, count: usize) -> &'a mut [f32] {
        // SAFETY: the values are inside the buffer, the card never writes them, and the caller has them alone.
        unsafe { std::slice::from_raw_parts_mut(self.0.first(count), count) }
    }
}

/// What only the host and copies that it waits for touch. It keeps its own driver.
pub struct PinnedValues {
    region: Region<f32>,
    _owner: Arc<dyn Driver>,
}

impl PinnedValues {
    pub fn allocate(owner: Arc<dyn Driver>, length: usize) -> Result<Self> {
        Ok(PinnedValues { region: Region::allocate(&*owner, length)?, _owner: owner })
    }
}

impl Deref for PinnedValues {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the region is this value's alone, its owner is alive, and any bits are a value.
        unsafe { std::slice::from_raw_parts(self.region.first(0), self.region.capacity) }
    }
}

impl DerefMut for PinnedValues {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.region.first(0), self.region.capacity) }
    }
}
