//! The tokens that stand for images in a prompt.
//!
//! Their ids lie beyond every vocabulary, and spell the image's hash. So whatever compares prompts, as the conversation cache
//! and the disk cache do, tells images apart without knowing of them. The model itself sees the pad token in their place.

use anyhow::{Result, ensure};
use strata_kernels::backend::ImageSpan;

use super::Image;

/// A template writes these three for an image.
pub const START_NAME: &str = "<|vision_start|>";
pub const PAD_NAME: &str = "<|image_pad|>";
pub const END_NAME: &str = "<|vision_end|>";

const IMAGE_BIT: u32 = 1 << 31;

pub fn is_image_token(token: u32) -> bool {
    token & IMAGE_BIT != 0
}

#[derive(Clone)]
pub struct PlacedImage {
    pub span: ImageSpan,
    pub image: Image,
}

/// Replaces each `pad` in `tokens` by the tokens of the next image. Without images, pads stay as they are.
pub fn expand(tokens: Vec<u32>, pad: u32, images: Vec<Image>) -> Result<(Vec<u32>, Vec<PlacedImage>)> {
    if images.is_empty() {
        return Ok((tokens, Vec::new()));
    }
    let mut texts = tokens.split(|&token| token == pad);
    let (places, count) = (texts.clone().count() - 1, images.len());
    ensure!(places == count, "the prompt has {PAD_NAME} {places} times, for {count} images");
    let (mut expanded, mut placed) = (texts.next().unwrap_or_default().to_vec(), Vec::new());
    for (image, text) in images.into_iter().zip(texts) {
        let span = ImageSpan { start: expanded.len(), grid: image.grid };
        let words = image.hash.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) | IMAGE_BIT);
        expanded.extend(words.cycle().take(image.grid.tokens()).chain(text.iter().copied()));
        placed.push(PlacedImage { span, image });
    }
    Ok((expanded, placed))
}
