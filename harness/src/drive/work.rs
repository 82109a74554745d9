//! The size of a request, from which its deadline and the time left are reckoned.

/// Tokens to read and to write.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub read: u64,
    pub written: u64,
}

impl Work {
    pub fn new(read: u32, written: u32) -> Self {
        Self { read: read.into(), written: written.into() }
    }
}
