//! Takes the oldest images out of JSON that is too large to parse. A client sends all its history with every turn, so without
//! this, a dozen screenshots would end a session.

use std::sync::LazyLock;

use regex::bytes::Regex;

/// Stands in the place of an image's data.
pub const SHED: &str = "[An image was here, which is too old to be shown.]";

/// So much goes at a time, so that most turns still find their start in the conversation cache.
const STEP_BYTES: usize = 8 << 20;

/// Where a protocol has an image, which for Ollama is in a list; then a whole string with no space, which starts as a
/// data URL does, or a PNG, JPEG, WebP or GIF in base64. Inside another string, all these quotes would be escaped.
static IMAGE: LazyLock<Regex> = LazyLock::new(|| {
    let place = r#"("(url|image_url|data|image|base64)"\s*:|[\[,])\s*"#;
    let data = r#""(data:image|iVBORw0KGgo|\\?/9j\\?/|UklGR|R0lGOD)([^"\\ ]|\\[^"])*""#;
    Regex::new(&format!("(?-u){place}{data}")).expect("the pattern is sound")
});

pub fn has_images(json: &[u8]) -> bool {
    IMAGE.is_match(json)
}

/// The pieces of `json` with as many of its first images replaced by [`SHED`] as bring it within `most_bytes`, or with all.
pub fn shed(json: &[u8], most_bytes: usize) -> Vec<&[u8]> {
    let excess = json.len().saturating_sub(most_bytes);
    let (mut pieces, mut next, mut saved) = (Vec::new(), 0, 0);
    // A small image would save less than its pieces take.
    for image in IMAGE.find_iter(json).filter(|image| image.len() >= 1024) {
        let quote = json[..image.end() - 1].iter().rposition(|&byte| byte == b'"').expect("it is a string");
        let data = quote + 1..image.end() - 1;
        let with_it = saved + data.len().saturating_sub(SHED.len());
        if saved >= excess && with_it > excess.next_multiple_of(STEP_BYTES) {
            break;
        }
        pieces.extend([&json[next..data.start], SHED.as_bytes()]);
        (next, saved) = (data.end, with_it);
    }
    pieces.push(&json[next..]);
    pieces
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn shed_value(json: &str, most_bytes: usize) -> Value {
        serde_json::from_slice(&shed(json.as_bytes(), most_bytes).concat()).unwrap()
    }

    #[test]
    fn only_whole_strings_of_image_data_go_however_they_are_escaped() {
        let data = "A+/".repeat(400);
        let images =
            ["data:image/png;base64,", "iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD"].map(|it| it.to_owned() + &data);
        let texts = [format!("{} is it", images[0]), json!({"url": images[0]}).to_string(), data, "/9j/".into()];
        let body = json!({"images": images, "url": images[0], "text": images[0], "texts": texts});
        for json in [body.to_string(), format!("{body:#}").replace('/', r"\/").replace('+', r"\u002B")] {
            assert_eq!(shed_value(&json, json.len()), body);
            assert_eq!(
                shed_value(&json, 0),
                json!({"images": vec![SHED; 5], "url": SHED, "text": images[0], "texts": texts})
            );
        }
    }

    #[test]
    fn the_oldest_go_several_at_a_time_but_no_large_one_that_fits() {
        let image = |mib: usize| format!("/9j/{}", "A".repeat((mib << 20) - 16));
        let kept = |images: Vec<String>| {
            let left = shed_value(&json!(images).to_string(), 16 << 20);
            left.as_array().unwrap().iter().rev().take_while(|image| *image != SHED).count()
        };
        assert_eq!([8, 9, 10, 13].map(|count| kept(vec![image(2); count])), [8, 5, 6, 5]);
        assert_eq!(kept(vec![image(4), image(13)]), 1);
    }
}
