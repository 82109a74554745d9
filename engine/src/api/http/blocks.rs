//! Bytes that grow a block at a time, so that they never move and take little more than their length.

const BLOCK_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Blocks(pub Vec<Vec<u8>>);

impl Blocks {
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * BLOCK_BYTES + last.len())
    }

    pub fn extend(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match self.0.last_mut().filter(|last| last.len() < BLOCK_BYTES) {
                Some(last) => {
                    let fitting;
                    (fitting, bytes) = bytes.split_at(bytes.len().min(BLOCK_BYTES - last.len()));
                    last.reserve_exact(fitting.len());
                    last.extend_from_slice(fitting);
                }
                // Most contents are short, so only the first block starts small.
                None => self.0.push(Vec::with_capacity(if self.0.is_empty() { 0 } else { BLOCK_BYTES })),
            }
        }
    }
}
