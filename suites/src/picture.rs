//! Pictures of coloured shapes, with the words for what they show. A seed gives the same pixels on every system.

use crate::Random;

const COLUMNS: u32 = 5;
const ROWS: u32 = 4;

/// The stripe along the bottom edge takes one part in so many of the height.
const STRIPE_PARTS: u32 = 32;

const COLOURS: [(&str, [u8; 3]); 8] = [
    ("red", [220, 30, 30]),
    ("orange", [250, 140, 10]),
    ("yellow", [240, 215, 0]),
    ("green", [30, 150, 50]),
    ("blue", [30, 70, 220]),
    ("purple", [130, 40, 170]),
    ("brown", [115, 70, 30]),
    ("black", [15, 15, 15]),
];

/// Whether a point lies in a form of radius `r`, from its offsets to the right of the centre and below it.
type Outline = fn(i64, i64, i64) -> bool;

const FORMS: [(&str, Outline); 5] = [
    ("circle", |x, y, r| x * x + y * y <= r * r),
    ("square", |x, y, r| x.abs().max(y.abs()) <= r),
    ("diamond", |x, y, r| x.abs() + y.abs() <= r),
    ("triangle", |x, y, r| y <= r && 2 * x.abs() <= y + r),
    ("cross", |x, y, r| x.abs().max(y.abs()) <= r && 3 * x.abs().min(y.abs()) <= r),
];

/// Radii, in percent of the shorter side of a shape's place.
const SIZES: [(&str, u32); 2] = [("small", 22), ("large", 44)];

struct Shape {
    size: (&'static str, u32),
    colour: (&'static str, [u8; 3]),
    form: (&'static str, Outline),
}

/// A grid of shapes on a pale ground.
pub struct Picture {
    /// Row by row.
    shapes: Vec<Shape>,
    ground: [u8; 3],
}

impl Picture {
    pub fn new(seed: u64) -> Self {
        let mut random = Random(seed);
        let ground = [(); 3].map(|()| 225 + random.below(31) as u8);
        let shape = |_| Shape {
            size: SIZES[random.below(SIZES.len())],
            colour: COLOURS[random.below(COLOURS.len())],
            form: FORMS[random.below(FORMS.len())],
        };
        Self { shapes: (0..COLUMNS * ROWS).map(shape).collect(), ground }
    }

    /// A true answer to [`crate::Script::picture_question`].
    pub fn caption(&self) -> String {
        let name = |Shape { size, colour, form }: &Shape| format!("{} {} {}", size.0, colour.0, form.0);
        self.shapes.iter().map(name).collect::<Vec<_>>().join(", ") + "."
    }

    /// Rows of RGB bytes, for sides of at least 32 pixels. A stripe along the bottom edge shows the bytes of `stamp` as
    /// shades of grey, so that copies can be made which no cache takes for each other.
    pub fn pixels(&self, width: u32, height: u32, stamp: u64) -> Vec<u8> {
        let above_stripe = height - height / STRIPE_PARTS;
        let (across, down) = (width.div_ceil(COLUMNS), above_stripe.div_ceil(ROWS));
        let offset = |at: u32, side: u32| i64::from(at % side) - i64::from(side / 2);
        let pixel = |x: u32, y: u32| {
            if y >= above_stripe {
                return [stamp.to_be_bytes()[(8 * x / width) as usize]; 3];
            }
            let Shape { size, colour, form } = &self.shapes[(y / down * COLUMNS + x / across) as usize];
            let radius = across.min(down) * size.1 / 100;
            if form.1(offset(x, across), offset(y, down), radius.into()) { colour.1 } else { self.ground }
        };
        (0..height).flat_map(|y| (0..width).flat_map(move |x| pixel(x, y))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caption_names_the_colour_and_the_size_that_each_place_shows() {
        let picture = Picture::new(7);
        let (pixels, caption) = (picture.pixels(640, 480, 0), picture.caption());
        let names: Vec<&str> = caption.split(", ").collect();
        assert_eq!(names.len(), 20);
        for (place, name) in names.into_iter().enumerate() {
            let (x, y) = (place % 5 * 128 + 64, place / 5 * 117 + 58);
            let colour = COLOURS.iter().find(|(colour, _)| name.contains(&format!(" {colour} "))).unwrap().1;
            let shows = |y: usize| pixels[3 * (640 * y + x)..][..3] == colour;
            assert_eq!([shows(y), shows(y + 40)], [true, name.starts_with("large")], "{name}");
        }
    }

    #[test]
    fn a_seed_repeats_its_picture_and_a_stamp_changes_only_the_stripe() {
        for (width, height) in [(32, 32), (33, 1000), (641, 479)] {
            let draw = |seed, stamp| Picture::new(seed).pixels(width, height, stamp);
            let (first, stamped) = (draw(1, 0), draw(1, 1));
            assert!(first.len() as u32 == 3 * width * height && first == draw(1, 0) && first != draw(2, 0));
            let shapes = (3 * width * (height - height / 32)) as usize;
            assert!(first[..shapes] == stamped[..shapes] && first != stamped);
        }
    }
}
