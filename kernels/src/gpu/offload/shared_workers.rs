//! One set of the CPU's threads for all cards of the process. Each card's own would spin on the cores that the next needs.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::Result;

/// The settings that workers were started with.
type Key = [Option<usize>; 2];

pub struct SharedWorkers<T>(Mutex<Vec<(Key, Weak<Mutex<T>>)>>);

impl<T> SharedWorkers<T> {
    pub const fn new() -> Self {
        SharedWorkers(Mutex::new(Vec::new()))
    }

    /// They end with their last user.
    pub fn get_or_start(&self, key: Key, start: impl FnOnce() -> Result<T>) -> Result<Arc<Mutex<T>>> {
        let mut known = lock(&self.0);
        if let Some(workers) = known.iter().filter(|(own, _)| *own == key).find_map(|(_, workers)| workers.upgrade()) {
            return Ok(workers);
        }
        let workers = Arc::new(Mutex::new(start()?));
        known.retain(|(own, _)| *own != key);
        known.push((key, Arc::downgrade(&workers)));
        Ok(workers)
    }
}

/// Workers keep nothing from one job to the next that a panic could spoil.
pub fn lock<T>(workers: &Mutex<T>) -> MutexGuard<'_, T> {
    workers.lock().unwrap_or_else(PoisonError::into_inner)
}
