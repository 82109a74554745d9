//! The n-gram table. It stays in its file, and each token reads a few scattered rows of it.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rayon::prelude::*;
use strata_kernels::backend::MAX_DECODE_ROWS;
use strata_kernels::cpu::prefetch;
use strata_kernels::network::{Buffer, Unpack};

use crate::models::config::{MAX_NGRAM, NgramConfig};
use crate::weights::mapping::{Hint, Mapping};
use crate::weights::{Tensor, Weights};

/// Tokens whose rows a thread asks the system for before it waits for the first. Fewer do not earn a thread.
const TOKENS_IN_FLIGHT: usize = 32;

/// A row that takes longer than this has come from the disk.
const SLOW_ROW: Duration = Duration::from_micros(40);

/// The latest tokens of a sequence, newest first; enough of them that a decode step can be taken back.
#[derive(Clone, Copy, Debug, Default)]
pub struct History([Option<u32>; MAX_NGRAM + MAX_DECODE_ROWS]);

impl History {
    pub fn push(&mut self, position: usize, token: u32) {
        if position == 0 {
            *self = History::default();
        }
        self.continue_with(token);
    }

    fn continue_with(&mut self, token: u32) {
        self.0.rotate_right(1);
        self.0[0] = Some(token);
    }

    pub fn pop(&mut self, count: usize) {
        self.0[..count].fill(None);
        self.0.rotate_left(count);
    }

    /// What it becomes with each of these tokens.
    fn followed_by(mut self, tokens: &[u32]) -> Vec<History> {
        let push = |token: &u32| {
            self.continue_with(*token);
            self
        };
        tokens.iter().map(push).collect()
    }

    /// The table's row for each head.
    fn rows(self, config: &NgramConfig) -> impl Iterator<Item = usize> {
        let mut hashes = [0u64; MAX_NGRAM];
        let (mut hash, mut hidden) = (0, false);
        for (back, multiplier) in config.multipliers.iter().enumerate() {
            let token = self.0[back].filter(|_| !hidden).unwrap_or(config.separator);
            hidden = back > 0 && token == config.separator;
            hash ^= u64::from(token).wrapping_mul(*multiplier);
            hashes[back] = hash;
        }
        let heads_per_size = config.heads.len() / (config.multipliers.len() - 1);
        let row = move |(head, (first, count)): (usize, &(u64, u64))| first + hashes[1 + head / heads_per_size] % count;
        config.heads.iter().enumerate().map(row).map(|row| row as usize)
    }
}

pub struct NgramTable {
    /// Where the network expects a step's rows, as the file has them.
    pub buffer: Buffer,
    /// The time spent in all lookups so far.
    pub time: Duration,
    reader: Arc<Reader>,
    /// The last lookup waited for the disk.
    cold: bool,
}

struct Reader {
    table: Tensor,
    config: NgramConfig,
    /// The files that the table lies in.
    files: Vec<Arc<Mapping>>,
}

impl NgramTable {
    pub fn new(weights: &Weights, table: Tensor, config: NgramConfig, buffer: Buffer) -> NgramTable {
        let files = weights.files().iter().map(|(_, file)| file.clone());
        let files = files.filter(|file| table.pieces().any(|piece| file.holds(piece))).collect();
        let reader = Arc::new(Reader { table, config, files });
        reader.table.pieces().for_each(|piece| reader.advise(piece, Hint::Scattered));
        NgramTable { buffer, time: Duration::ZERO, reader, cold: true }
    }

    /// Makes the next lookups read from the disk.
    pub fn evict(&self) -> Result<()> {
        let evict = |piece: &[u8]| self.reader.file_of(piece).map_or(Ok(()), |file| file.evict(piece));
        self.reader.table.pieces().try_for_each(|piece| evict(piece))
    }

    /// The values in a row of [`NgramTable::buffer`].
    pub fn width(&self) -> usize {
        self.reader.packed_width()
    }

    /// Writes the rows of the newest token of each history. Returns when it began and ended.
    pub fn look_up(&mut self, histories: &[History], packed: &mut [f32]) -> Range<Instant> {
        let start = Instant::now();
        let (reader, width) = (&self.reader, self.width());
        self.cold = if histories.len() <= TOKENS_IN_FLIGHT {
            reader.read(histories, packed, self.cold)
        } else {
            let batches = histories.par_chunks(TOKENS_IN_FLIGHT).zip(packed.par_chunks_mut(TOKENS_IN_FLIGHT * width));
            batches.map(|(histories, packed)| reader.read(histories, packed, false)).reduce(|| false, |a, b| a || b)
        };
        let end = Instant::now();
        self.time += end - start;
        start..end
    }

    /// Starts to bring the rows of the tokens after `history` into RAM. One thread is enough to keep a disk busy.
    pub fn read_ahead(&self, history: History, tokens: &[u32]) {
        let (reader, histories) = (self.reader.clone(), history.followed_by(tokens));
        rayon::spawn(move || {
            histories.chunks(TOKENS_IN_FLIGHT).for_each(|histories| _ = reader.fetch(histories, false))
        });
    }
}

impl Reader {
    fn packed_width(&self) -> usize {
        Unpack::packed_width(self.table.format, self.config.embedding_width())
    }

    fn file_of(&self, bytes: &[u8]) -> Option<&Arc<Mapping>> {
        self.files.iter().find(|file| file.holds(bytes))
    }

    fn advise(&self, bytes: &[u8], hint: Hint) {
        if let Some(file) = self.file_of(bytes) {
            file.advise(bytes, hint);
        }
    }

    /// Asking ahead costs more than reading a row that is in RAM, so unless told to, this starts at its first slow row.
    /// Returns the rows, now in RAM, and whether it met one.
    fn fetch(&self, histories: &[History], asks_ahead: bool) -> (Vec<&[u8]>, bool) {
        let numbers = histories.iter().flat_map(|history| history.rows(&self.config));
        let rows: Vec<&[u8]> = numbers.map(|number| self.table.row(number)).collect();
        // Timing a row keeps its misses from overlapping those of the next.
        rows.iter().for_each(|row| prefetch(row, 0, row.len() + 63));
        let resident = if asks_ahead { 0 } else { rows.iter().take_while(|row| is_quick_to_touch(row)).count() };
        rows[resident..].iter().for_each(|row| self.advise(row, Hint::Soon));
        let waited = !rows[resident..].iter().all(|row| is_quick_to_touch(row));
        (rows, waited)
    }

    fn read(&self, histories: &[History], packed: &mut [f32], asks_ahead: bool) -> bool {
        let (rows, waited) = self.fetch(histories, asks_ahead);
        for (rows, packed) in rows.chunks(self.config.heads.len()).zip(packed.chunks_exact_mut(self.packed_width())) {
            let places = bytemuck::cast_slice_mut(packed).chunks_exact_mut(rows[0].len());
            rows.iter().zip(places).for_each(|(row, place)| place.copy_from_slice(row));
        }
        waited
    }
}

fn is_quick_to_touch(row: &[u8]) -> bool {
    let start = Instant::now();
    std::hint::black_box([row[0], row[row.len() - 1]]);
    start.elapsed() < SLOW_ROW
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEPARATOR: u32 = 248_044;

    /// Heads 0, 7, 8 and 15 of Flash-Next, for the last of `tokens`.
    fn rows(tokens: &[u32]) -> [usize; 4] {
        let mut first = 0;
        let heads = [3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171].map(|extra| {
            first += 20_000_000 + extra;
            (first - 20_000_000 - extra, 20_000_000 + extra)
        });
        let multipliers = vec![23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071];
        let config =
            NgramConfig { layer: 1, multipliers, heads: heads.into(), row_width: 160, taps: 4, separator: SEPARATOR };
        let mut history = History([Some(5); _]);
        tokens.iter().enumerate().for_each(|(position, token)| history.push(position, *token));
        let rows: Vec<_> = history.rows(&config).collect();
        [0, 7, 8, 15].map(|head| rows[head])
    }

    #[test]
    fn rows_are_those_of_the_published_model() {
        assert_eq!(rows(&[9707]), [16_410_909, 152_932_897, 169_641_436, 300_984_276]);
        assert_eq!(rows(&[9707, 11, 1879]), [6_380_558, 148_942_556, 164_226_950, 312_121_804]);
    }

    #[test]
    fn the_rows_read_ahead_are_those_that_the_next_chunk_needs() {
        let mut history = History::default();
        history.push(0, 9707);
        let ahead = history.followed_by(&[11, 1879]);
        for (position, token) in [(1, 11), (2, 1879)] {
            history.push(position, token);
            assert_eq!(ahead[position - 1].0, history.0);
        }
    }

    #[test]
    fn the_separator_hides_its_predecessors_only_from_later_tokens() {
        assert_eq!(rows(&[11, SEPARATOR, 9707]), rows(&[9707]));
        assert_ne!(rows(&[11, SEPARATOR]), rows(&[SEPARATOR]));
    }
}
