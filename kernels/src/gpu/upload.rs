//! Moves weights to the card through pinned buffers, on several threads, letting go of the file's pages as it goes.

use std::num::NonZero;
use std::sync::Mutex;
use std::{ptr, thread};

use super::driver::{ALIGNMENT, Address, Driver};
use crate::Result;
use crate::network::{Bytes, Matrix, Stack, Vector};

const PIECE_BYTES: usize = 4 << 20;

/// Enough to fill the link while each thread spends most of its time in page faults.
pub const MOST_THREADS: usize = 12;

/// What a region starts with.
pub enum Contents {
    Bytes(Bytes),
    Vector(Vector),
    /// A matrix decoded to f32.
    Widened(Matrix),
    /// A table with each expert's address, then the experts. See [`stack_table_bytes`].
    Experts(Stack),
}

pub fn stack_table_bytes(stack: &Stack) -> usize {
    (stack.count * size_of::<Address>()).next_multiple_of(ALIGNMENT)
}

impl Contents {
    /// Runs of bytes, each with its address.
    fn runs(self, address: Address) -> Vec<(Address, Bytes)> {
        let owned = |values: &[u8]| Bytes::from(values.to_vec());
        match self {
            Contents::Bytes(bytes) => vec![(address, bytes)],
            Contents::Vector(values) => vec![(address, owned(bytemuck::cast_slice(&values)))],
            Contents::Widened(matrix) => {
                let mut values = vec![0.0_f32; matrix.rows * matrix.columns];
                matrix.format.decode(&matrix.bytes, &mut values);
                vec![(address, owned(bytemuck::cast_slice(&values)))]
            }
            Contents::Experts(stack) => {
                let (first, each) = (address + stack_table_bytes(&stack) as Address, stack.expert_bytes());
                let table: Vec<Address> = (0..stack.count).map(|expert| first + (expert * each) as Address).collect();
                let mut runs = vec![(address, owned(bytemuck::cast_slice(&table)))];
                if stack.stride == each {
                    runs.push((first, stack.bytes.slice(0..stack.count * each)));
                } else {
                    runs.extend(table.iter().enumerate().map(|(expert, &at)| (at, stack.expert(expert).bytes)));
                }
                runs
            }
        }
    }
}

/// # Safety
/// Each address has room for its contents, and no kernel is running.
pub unsafe fn upload(driver: &dyn Driver, regions: Vec<(Address, Contents)>) -> Result<()> {
    let mut pieces = Vec::new();
    for (address, bytes) in regions.into_iter().flat_map(|(address, contents)| contents.runs(address)) {
        let piece =
            |start: usize| (address + start as Address, bytes.slice(start..bytes.len().min(start + PIECE_BYTES)));
        pieces.extend((0..bytes.len()).step_by(PIECE_BYTES).map(piece));
    }
    let sizes = || pieces.iter().map(|(_, bytes)| bytes.len());
    let Some(largest) = sizes().max() else { return Ok(()) };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let threads = sizes().sum::<usize>().div_ceil(16 * PIECE_BYTES).min(cores).min(MOST_THREADS);

    let waiting = Mutex::new(pieces.into_iter());
    let next = || waiting.lock().expect("taking a piece cannot panic").next();
    let work = || {
        let pinned = driver.allocate_pinned(largest)?;
        while let Some((address, bytes)) = next() {
            // SAFETY: the pinned buffer is this thread's and holds the largest piece; the caller vouches for the rest.
            unsafe {
                ptr::copy_nonoverlapping(bytes.as_ptr(), pinned as *mut u8, bytes.len());
                driver.upload(address, pinned, bytes.len())?;
            }
            bytes.release();
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("an upload thread panicked"))
    })
}
