//! Knows each image by its pixels. A client sends its whole history with every turn, so recent files are not decoded again.

use std::num::NonZero;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use image::RgbaImage;
use lru::LruCache;
use sha2::{Digest, Sha256};
use strata_kernels::network::TokenGrid;

use super::{Preprocessing, file};

type Hash = [u8; 32];

const KNOWN_FILES: NonZero<usize> = NonZero::new(4096).unwrap();

/// How many of the largest images a cache of pixels or embeddings holds.
pub fn kept_images(most_tokens: usize) -> NonZero<usize> {
    NonZero::<usize>::MIN.saturating_add((16_384 / most_tokens).max(2) - 1)
}

pub struct Reader {
    pub preprocessing: Preprocessing,
    /// By a file's hash, that of its pixels, or why it has none.
    known: Mutex<LruCache<Hash, Result<Hash, String>>>,
    /// Scaled pixels by their hash, for the time between a request's arrival and its turn.
    pixels: Mutex<LruCache<Hash, Arc<RgbaImage>>>,
    /// A large photo takes hundreds of MiB, so only one is decoded at a time.
    decoding: Mutex<()>,
}

/// A file that is known to decode.
#[derive(Clone)]
pub struct Image {
    /// Of its grid and its scaled pixels.
    pub hash: Hash,
    pub grid: TokenGrid,
    file: Arc<[u8]>,
    reader: Arc<Reader>,
}

fn locked<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    // A decoder that panics on one file must not end the reading of all others.
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl Reader {
    pub fn new(preprocessing: Preprocessing) -> Arc<Reader> {
        let (known, pixels) = (LruCache::new(KNOWN_FILES), LruCache::new(kept_images(preprocessing.most_tokens)));
        Arc::new(Reader { preprocessing, known: known.into(), pixels: pixels.into(), decoding: Mutex::default() })
    }

    /// From the file's header alone.
    pub fn grid(&self, file: &[u8]) -> Result<TokenGrid> {
        Ok(self.preprocessing.grid(file::check_header(file)?))
    }

    pub fn read(self: &Arc<Self>, file: Arc<[u8]>) -> Result<Image> {
        let (grid, name) = (self.grid(&file)?, Hash::from(Sha256::digest(&file)));
        let known = locked(&self.known).get(&name).cloned();
        let decode = || self.decode(&file, grid).map(|(hash, _)| hash).map_err(|cause| format!("{cause:#}"));
        let hash = known.unwrap_or_else(decode);
        locked(&self.known).put(name, hash.clone());
        Ok(Image { hash: hash.map_err(anyhow::Error::msg)?, grid, file, reader: self.clone() })
    }

    fn decode(&self, file: &[u8], grid: TokenGrid) -> Result<(Hash, Arc<RgbaImage>)> {
        let _turn = locked(&self.decoding);
        let mut pixels = file::pixels(file, self.preprocessing.size(grid))?;
        // What was transparent is white by now.
        pixels.pixels_mut().for_each(|pixel| pixel[3] = u8::MAX);
        let hash = Sha256::new().chain_update(pixels.width().to_le_bytes()).chain_update(&*pixels).finalize().into();
        let pixels = Arc::new(pixels);
        locked(&self.pixels).put(hash, pixels.clone());
        Ok((hash, pixels))
    }
}

impl Image {
    pub fn file_bytes(&self) -> usize {
        self.file.len()
    }

    /// What the encoder takes.
    pub fn patches(&self) -> Result<Vec<u8>> {
        let kept = locked(&self.reader.pixels).get(&self.hash).cloned();
        let pixels = kept.map_or_else(|| self.reader.decode(&self.file, self.grid).map(|(_, pixels)| pixels), Ok)?;
        Ok(self.reader.preprocessing.patches(self.grid, &pixels))
    }
}
