//! The size that an image is scaled to, and how its pixels become patches. Both are as in `transformers`.

use image::RgbaImage;
use strata_kernels::network::TokenGrid;

#[derive(Clone, Copy, Debug)]
pub struct Preprocessing {
    /// In pixels. A token's side is twice that.
    pub patch_side: usize,
    pub least_tokens: usize,
    pub most_tokens: usize,
}

impl Preprocessing {
    /// For an image of this width and height.
    pub fn grid(&self, size: [u32; 2]) -> TokenGrid {
        let (unit, sides) = ((2 * self.patch_side) as f64, size.map(f64::from));
        let (area, tokens_of) = (sides[0] * sides[1], |sides: [f64; 2]| (sides[0] * sides[1]) as usize);
        let mut counts = sides.map(|side| (side / unit).round_ties_even());
        if tokens_of(counts) < self.least_tokens {
            let stretch = (self.least_tokens as f64 * unit * unit / area).sqrt();
            counts = sides.map(|side| (side * stretch / unit).ceil());
        }
        if tokens_of(counts) > self.most_tokens {
            let shrink = (area / (self.most_tokens as f64 * unit * unit)).sqrt();
            counts = sides.map(|side| (side / shrink / unit).floor());
        }
        let [columns, rows] = counts.map(|count| count.max(1.0) as usize);
        // A side has at least one token, which can pass the most. Memory is planned for that, so the other gives way.
        TokenGrid { rows: rows.min(self.most_tokens), columns: columns.min(self.most_tokens) }
    }

    /// The width and height of a grid's pixels.
    pub(super) fn size(&self, grid: TokenGrid) -> [u32; 2] {
        [grid.columns, grid.rows].map(|tokens| (2 * self.patch_side * tokens) as u32)
    }

    /// `[patches, (red, green, blue), patch_side, patch_side]`.
    pub(super) fn patches(&self, grid: TokenGrid, pixels: &RgbaImage) -> Vec<u8> {
        let (side, width, pixels) = (self.patch_side, pixels.width() as usize, pixels.as_chunks::<4>().0);
        let mut values = Vec::with_capacity(3 * pixels.len());
        for [row, column] in (0..grid.patches()).map(|patch| grid.place_of(patch)) {
            for channel in 0..3 {
                for y in row * side..(row + 1) * side {
                    let line = &pixels[y * width + column * side..][..side];
                    values.extend(line.iter().map(|pixel| pixel[channel]));
                }
            }
        }
        values
    }
}
