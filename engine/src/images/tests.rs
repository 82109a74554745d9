use std::io::Cursor;
use std::path::{Path, PathBuf};

use image::{ImageFormat, RgbImage};
use strata_kernels::network::TokenGrid;

use super::*;

/// That of scripts/image_fixtures.py.
const TINY: Preprocessing = Preprocessing { patch_side: 8, least_tokens: 4, most_tokens: 16 };
const REAL: Preprocessing = Preprocessing { patch_side: 16, least_tokens: 64, most_tokens: 1024 };

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/oracle/images").join(name)
}

/// The largest difference from the pixels that `transformers` gave.
fn levels_off(name: &str) -> u8 {
    let (file, theirs) =
        (std::fs::read(fixture(name)).unwrap(), image::open(fixture(&format!("{name}.scaled.png"))).unwrap());
    let ours = file::pixels(&file, TINY.size(TINY.grid(check_header(&file).unwrap()))).unwrap();
    let theirs = theirs.into_rgb8();
    assert_eq!(ours.dimensions(), theirs.dimensions(), "{name}");
    let differences = ours.pixels().zip(theirs.pixels()).flat_map(|(a, b)| [0, 1, 2].map(|at| a[at].abs_diff(b[at])));
    differences.max().unwrap()
}

#[test]
fn pixels_are_within_a_level_of_those_of_transformers() {
    let files =
        "large.png small.png halves.png transparent.png grey.png turned.png mirrored.png lossless.webp palette.gif";
    let wrong = Vec::from_iter(files.split(' ').map(|name| (name, levels_off(name))).filter(|(_, levels)| *levels > 1));
    assert_eq!(wrong, []);
}

/// The standard lets decoders differ by a level in brightness and in each colour difference, which add up to three.
#[test]
fn a_turned_jpeg_differs_only_as_decoders_may() {
    assert!(levels_off("turned.jpg") <= 3, "{}", levels_off("turned.jpg"));
}

#[test]
fn every_size_gets_a_grid_within_the_most_tokens() {
    let grid = |width, height| REAL.grid([width, height]);
    let wanted = [(15, 20), (24, 42), (8, 8)].map(|(rows, columns)| TokenGrid { rows, columns });
    assert_eq!([grid(640, 480), grid(1920, 1080), grid(1, 1)], wanted);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let (short, most_tokens) = (random.u32(1..3000), random.usize(16..2000));
        let mut size = [short, short * random.u32(1..=200)];
        random.shuffle(&mut size);
        let tokens = Preprocessing { most_tokens, least_tokens: most_tokens.min(64), ..REAL }.grid(size).tokens();
        assert!((1..=most_tokens).contains(&tokens), "{size:?} gives {tokens} of {most_tokens}");
    }
}

fn encoded(picture: &RgbImage, format: ImageFormat) -> std::sync::Arc<[u8]> {
    let mut file = Cursor::new(Vec::new());
    picture.write_to(&mut file, format).unwrap();
    file.into_inner().into()
}

#[test]
fn an_image_is_known_by_its_pixels_and_its_shape() {
    let hash = |picture: &RgbImage, format| Reader::new(TINY).read(encoded(picture, format)).unwrap().hash;
    let (wide, mut marked) = (RgbImage::new(64, 32), RgbImage::new(64, 32));
    marked[(63, 31)][2] = 1;
    assert_eq!(hash(&wide, ImageFormat::Png), hash(&wide, ImageFormat::WebP));
    assert_ne!(hash(&wide, ImageFormat::Png), hash(&marked, ImageFormat::Png));
    assert_ne!(hash(&wide, ImageFormat::Png), hash(&RgbImage::new(32, 64), ImageFormat::Png));
}

#[test]
fn a_file_that_is_cut_off_anywhere_in_its_pixels_is_refused_and_a_trailer_is_not() {
    for name in ["large.png", "turned.jpg", "lossless.webp", "palette.gif"] {
        let (file, reader) = (std::fs::read(fixture(name)).unwrap(), Reader::new(TINY));
        for length in (0..file.len() - 32).step_by(41) {
            assert!(reader.read(file[..length].into()).is_err(), "{name} was read from {length} bytes");
        }
        let [whole, trailed] =
            [&[][..], b"\xFF\xDA a phone's video"].map(|more| reader.read([&file, more].concat().into()));
        assert_eq!(whole.unwrap().hash, trailed.unwrap().hash);
    }
}
