//! The memory that each thread of a pool has to itself.

use std::any::Any;

use super::memory::Aligned;

/// The rows of weights in one task. It is a group of the next matmul's input.
pub(super) const TILE_ROWS: usize = 32;

/// One token's results for a tile's rows.
pub(super) type TileRow = [f32; TILE_ROWS];

/// Only `kept` holds anything from one task to the next.
#[derive(Default)]
pub(super) struct Scratch {
    /// A prompt's weights, transposed.
    pub panel: Aligned<TileRow>,
    pub tiles: [Aligned<TileRow>; 3],
    pub floats: Aligned<f32>,
    pub offsets: Vec<usize>,
    pub kept: Kept,
}

/// One value, of a type that the pool's owner chooses.
#[derive(Default)]
pub(super) struct Kept(Option<Box<dyn Any + Send>>);

impl Kept {
    pub fn get_or_make<T: Any + Send>(&mut self, make: impl FnOnce() -> T) -> &mut T {
        self.0.get_or_insert_with(|| Box::new(make())).downcast_mut().expect("a pool's tasks keep one type")
    }
}
