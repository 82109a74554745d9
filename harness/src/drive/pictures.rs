//! Puts drawn pictures into requests, and learns how many tokens a server makes of them.

use base64::Engine;
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};
use serde_json::{Value, json};
use strata_suites::{Picture, script};

use super::ruler::{Ruler, tokenize};
use super::texts::Key;
use super::{Fault, Gauge, Work};

/// A picture with the question about it.
#[derive(Clone, Debug)]
pub struct Shown {
    /// A PNG file, as a data URL.
    pub url: String,
    question: String,
}

impl Shown {
    /// `key` chooses what the picture shows, and `stamp` makes a copy of it that no cache has seen.
    pub fn new(key: Key, stamp: Key, width: u32, height: u32) -> Self {
        let (pixels, mut file) = (Picture::new(key.0).pixels(width, height, stamp.0), Vec::new());
        PngEncoder::new(&mut file)
            .write_image(&pixels, width, height, ExtendedColorType::Rgb8)
            .expect("the pixels fill the size, and memory takes any write");
        let url = format!("data:image/png;base64,{}", base64::engine::general_purpose::STANDARD.encode(file));
        Self { url, question: key.opening(&script().picture_question) }
    }

    pub fn conversation(&self) -> Value {
        let parts = json!([
            {"type": "image_url", "image_url": {"url": self.url}},
            {"type": "text", "text": self.question},
        ]);
        json!({"messages": [{"role": "user", "content": parts}]})
    }
}

impl Gauge<'_> {
    /// The length of a prompt with a picture of this size, if the server can count that without running it.
    pub async fn picture_prompt(&self, width: u32, height: u32) -> Option<u32> {
        if self.profile.ruler != Ruler::Messages {
            return None;
        }
        self.count(Shown::new(Key(0), Key(0), width, height).conversation()).await.ok()
    }

    /// The ids of the prompt as our engine's `/logprobs` takes them, in which one stands for the whole picture.
    pub(super) async fn unexpanded_ids(&self, shown: &Shown) -> Result<Vec<Value>, Fault> {
        let inputs = self.profile.template_inputs(shown.conversation(), self.think);
        let rendered = self.client.post("/apply-template", &inputs, Work::default()).await?;
        tokenize(self.client, rendered["prompt"].as_str().ok_or(Fault::other("/apply-template gave no prompt"))?).await
    }

    /// How many tokens the picture adds to [`Self::unexpanded_ids`]. Arms may scale it differently, so each is asked.
    pub(super) async fn expansion(&self, shown: &Shown) -> Result<usize, Fault> {
        let inputs = self.profile.template_inputs(shown.conversation(), self.think);
        let expanded = Ruler::Messages.count(self.client, &inputs).await? as usize;
        Ok(expanded.saturating_sub(self.unexpanded_ids(shown).await?.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_picture_is_a_png_of_its_pixels_well_within_what_a_server_takes() {
        let side = strata_suites::MOST_PICTURE_SIDE;
        let shown = Shown::new(Key(1), Key(2), side, side / 2 + 1);
        let encoded = shown.url.strip_prefix("data:image/png;base64,").unwrap();
        let file = base64::engine::general_purpose::STANDARD.decode(encoded).unwrap();
        let read = image::load_from_memory(&file).unwrap().into_rgb8();
        assert!(file.len() < 2 << 20 && read.width() == side, "{} bytes", file.len());
        assert!(read.into_raw() == Picture::new(1).pixels(side, side / 2 + 1, 2));
    }
}
