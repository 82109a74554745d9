//! Reads PNG, JPEG, WebP and GIF files, within limits that are checked before any pixel is decoded.

use std::io::Cursor;

use anyhow::{Context, Result, anyhow, ensure};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer, images};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbaImage};

pub const MOST_BYTES: usize = 10 << 20;
/// Phones take photos of 50 million.
const MOST_PIXELS: u64 = 50 << 20;
/// Of the longer side to the shorter, as in `transformers`.
const MOST_ASPECT: u64 = 200;
/// For all pixels, at the file's own depth. So a file of 16 bits may have fewer.
const MOST_DECODED_BYTES: u64 = 4 * MOST_PIXELS;

const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

fn damaged(error: image::ImageError) -> anyhow::Error {
    anyhow!("it is damaged: {}", error.to_string().trim_end())
}

fn open(file: &[u8]) -> Result<(impl ImageDecoder, Orientation)> {
    ensure!(file.len() <= MOST_BYTES, "the file is over the limit of {} MiB", MOST_BYTES >> 20);
    let format = image::guess_format(file).ok().filter(|format| FORMATS.contains(format));
    let mut reader = ImageReader::with_format(Cursor::new(file), format.context("it is no PNG, JPEG, WebP or GIF")?);
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(MOST_DECODED_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(u64::from);
    let size = format!("it has {width} by {height} pixels");
    ensure!((1..=MOST_PIXELS).contains(&(width * height)), "{size}, and the limit is {MOST_PIXELS} in all");
    ensure!(width.max(height) <= MOST_ASPECT * width.min(height), "{size}, and the limit is {MOST_ASPECT} to 1");
    let most = MOST_DECODED_BYTES >> 20;
    ensure!(decoder.total_bytes() <= MOST_DECODED_BYTES, "{size} of 16 bits, which take over the limit of {most} MiB");
    ensure!(format != Some(ImageFormat::Jpeg) || jpeg_ends(file), "it is damaged: the file is cut off");
    // A picture with broken EXIF data is still a picture.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

/// Whether an end marker follows the first scan. The decoder would paint what is missing grey.
fn jpeg_ends(file: &[u8]) -> bool {
    let mut rest = &file[2..];
    loop {
        rest = match rest {
            [0xFF, 0xDA, scans @ ..] => return scans.windows(2).any(|marker| marker == [0xFF, 0xD9]),
            // A segment, which may hold a thumbnail with markers of its own.
            [0xFF, 0xC0..=0xFE, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, later @ ..] => later,
            [] => return false,
        };
    }
}

fn swaps_sides(orientation: Orientation) -> bool {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH)
}

/// Refuses what the header shows to be unreadable. Gives the width and the height, as the picture stands upright.
pub fn check_header(file: &[u8]) -> Result<[u32; 2]> {
    let (decoder, orientation) = open(file)?;
    let (width, height) = decoder.dimensions();
    Ok(if swaps_sides(orientation) { [height, width] } else { [width, height] })
}

/// The picture upright, on white, and scaled to this width and height. An animation gives its first frame.
pub(super) fn pixels(file: &[u8], [width, height]: [u32; 2]) -> Result<RgbaImage> {
    let (decoder, orientation) = open(file)?;
    let mut picture = DynamicImage::from_decoder(decoder).map_err(damaged)?.into_rgba8();
    for pixel in picture.pixels_mut().filter(|pixel| pixel[3] < u8::MAX) {
        let alpha = u32::from(pixel[3]);
        pixel.0 = pixel.0.map(|level| ((u32::from(level) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    // Each pass rounds and clips, so their order shows: `transformers` scales the upright picture's width first.
    let (old_width, old_height) = picture.dimensions();
    let sizes = match swaps_sides(orientation) {
        false => [[width, old_height], [width, height]],
        true => [[old_width, width], [height, width]],
    };
    let mut scaled = DynamicImage::from(sizes.into_iter().try_fold(picture, scale)?);
    scaled.apply_orientation(orientation);
    Ok(scaled.into_rgba8())
}

fn scale(picture: RgbaImage, [width, height]: [u32; 2]) -> Result<RgbaImage> {
    let from = images::ImageRef::new(picture.width(), picture.height(), &picture, PixelType::U8x4)?;
    let mut scaled = RgbaImage::new(width, height);
    let mut to = images::Image::from_slice_u8(width, height, &mut scaled, PixelType::U8x4)?;
    let bicubic = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::CatmullRom)).use_alpha(false);
    Resizer::new().resize(&from, &mut to, &bicubic)?;
    Ok(scaled)
}
