//! What a loaded model keeps on the host to read images: each sequence's, and the embeddings of recent ones.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use lru::LruCache;
use strata_kernels::backend::{Backend, Chunk, Embeddings};

use crate::images::{Image, PlacedImage, is_image_token, kept_images};
use crate::models::Vision;

/// The error of an image that could not be encoded. Sequences without it are unharmed.
#[derive(Debug, thiserror::Error)]
#[error("an image could not be encoded: {0:#}")]
pub struct NotEncoded(anyhow::Error);

/// What the encoder has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Encoded {
    pub images: usize,
    pub time: Duration,
}

pub(super) struct Sight {
    pub vision: Vision,
    /// For each sequence.
    pub placed: Vec<Vec<PlacedImage>>,
    /// By the image's hash: `[tokens, width]`.
    embeddings: LruCache<[u8; 32], Arc<Vec<f32>>>,
    pub encoded: Encoded,
}

/// An image that a chunk reads some of.
pub(super) struct Seen {
    start: usize,
    width: usize,
    embeddings: Arc<Vec<f32>>,
}

impl Seen {
    pub fn within(&self, chunk: &Chunk) -> Embeddings<'_> {
        let (width, skipped, first) =
            (self.width, chunk.start.saturating_sub(self.start), self.start.saturating_sub(chunk.start));
        let values = &self.embeddings[skipped * width..];
        Embeddings { first, width, values: &values[..values.len().min((chunk.tokens.len() - first) * width)] }
    }
}

impl Sight {
    pub fn new(vision: Vision, sequences: usize) -> Sight {
        let embeddings = LruCache::new(kept_images(vision.encoder.most_tokens));
        Sight { vision, placed: vec![Vec::new(); sequences], embeddings, encoded: Encoded::default() }
    }

    /// Encodes those of the chunk's images that are not among the recent ones.
    pub fn images_of(&mut self, chunk: &Chunk, backend: &mut dyn Backend) -> Result<Vec<Seen>, NotEncoded> {
        let is_read =
            |it: &&PlacedImage| it.span.start < chunk.start + chunk.tokens.len() && chunk.start < it.span.end();
        let (placed, width) =
            (self.placed.get(chunk.sequence).into_iter().flatten(), self.vision.encoder.output_width());
        let mut encode = |image: &Image| {
            let began = Instant::now();
            let embeddings = backend.encode(image.grid, &image.patches()?)?;
            self.encoded = Encoded { images: self.encoded.images + 1, time: self.encoded.time + began.elapsed() };
            anyhow::Ok(Arc::new(embeddings))
        };
        let see = |PlacedImage { span, image }: &PlacedImage| {
            let embeddings = self.embeddings.try_get_or_insert(image.hash, || encode(image)).map_err(NotEncoded)?;
            Ok(Seen { start: span.start, width, embeddings: embeddings.clone() })
        };
        placed.filter(is_read).map(see).collect()
    }
}

/// `tokens` as the network reads them: with the pad token for each of an image's.
pub(super) fn padded<'a>(sight: Option<&Sight>, tokens: &'a [u32]) -> Cow<'a, [u32]> {
    let Some(sight) = sight else { return tokens.into() };
    tokens.iter().map(|&token| if is_image_token(token) { sight.vision.pad_token } else { token }).collect()
}
