//! Finds the file in an image part of any protocol. Only data in the request counts: no address is fetched, and no path opened.

use std::sync::Arc;

use data_url::{DataUrl, forgiving_base64};
use serde_json::Value;

use super::fields::Fields;
use super::shedding::SHED;
use crate::chat::ImagePart;

/// Why an image that was shed has no file.
pub const TOO_MUCH_DATA: &str = "this turn has too much image data; send up to 8 MiB of base64, or one image alone";

/// Where OpenAI's two protocols, Anthropic's, and the tool results of MCP and of agent libraries have the data.
const PLACES: [&str; 8] = ["image_url.url", "image_url", "source.data", "source.url", "data", "url", "image", "base64"];

pub fn is_image(kind: &str) -> bool {
    kind.contains("image") || kind.contains("screenshot")
}

/// Whether an object whose type speaks of an image is a protocol's part. A tool's own JSON may have such a type too.
pub fn is_part(object: &Value) -> bool {
    let has_source = PLACES.into_iter().chain(["source", "file_id"]).any(|place| object.get(place).is_some());
    has_source || object["type"] == "input_image" || object["type"] == "image_url"
}

/// The image of a part, at the start of its own text.
pub fn read(mut part: Fields) -> ImagePart {
    let place = PLACES.into_iter().find(|place| part.peek(place).is_some_and(Value::is_string));
    let field = place.map_or_else(|| part.path("").trim_end_matches('.').into(), |place| part.path(place));
    let image = from_text(field, place.and_then(|place| part.label(place)).as_deref());
    for detail in ["image_url.detail", "detail"] {
        if part.label(detail).is_some_and(|detail| detail == "low") {
            part.pass_over(detail);
        }
    }
    // The file's own first bytes say what it is.
    part.skip(&["image_url", "source", "mimeType", "mime_type", "media_type"]);
    part.finish();
    image
}

/// `text` is a data URL, or base64 alone.
pub fn from_text(field: String, text: Option<&str>) -> ImagePart {
    let file = match text.map(|text| (text, DataUrl::process(text))) {
        None => Err("it holds no data; send the file in base64"),
        Some((SHED, _)) => Err(TOO_MUCH_DATA),
        Some((_, Ok(url))) => url.decode_to_vec().map(|(file, _)| file).map_err(|_| "its base64 is damaged"),
        Some((text, Err(_))) => forgiving_base64::decode_to_vec(text.as_bytes())
            .map_err(|_| "it is neither a data URL nor base64, and the server fetches no address and opens no path"),
    };
    ImagePart { at: 0, field, file: file.map(Arc::from) }
}
