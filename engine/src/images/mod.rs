//! From an image's file to the patches that a vision encoder takes, and the tokens that stand for it. Internal.

mod file;
mod preprocessing;
mod reader;
mod tokens;

pub use file::{MOST_BYTES, check_header};
pub use preprocessing::Preprocessing;
pub use reader::{Image, Reader, kept_images};
pub use tokens::{END_NAME, PAD_NAME, PlacedImage, START_NAME, expand, is_image_token};

#[cfg(test)]
mod tests;
