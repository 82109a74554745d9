//! Where a sequence's images lie, and what that does to the positions by which the rope turns.
//!
//! The rope has three axes: time, row and column. Pair `i` of a head turns by axis `i % 3`. Text has one position `p` on all
//! three, and then `p + 1`. The token in row `r` and column `c` of an image has `(p, p + r, p + c)`, and the text after it goes on
//! at `p + max(rows, columns)`. Everything else, such as pages, causality and the indexer's blocks, goes by a token's index.

use crate::network::TokenGrid;

/// An image's tokens in a sequence, row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSpan {
    /// The index of the first.
    pub start: usize,
    pub grid: TokenGrid,
}

impl ImageSpan {
    pub fn end(&self) -> usize {
        self.start + self.grid.tokens()
    }
}

/// One sequence's images in order, each with how far the rope lags the index at its start.
#[derive(Clone, Debug, Default)]
pub struct RopePositions(Vec<(ImageSpan, usize)>);

impl RopePositions {
    pub fn new(images: &[ImageSpan]) -> RopePositions {
        let mut lag = 0;
        let with_lag = |&image: &ImageSpan| {
            let before = lag;
            lag += lag_of(image.grid);
            (image, before)
        };
        RopePositions(images.iter().map(with_lag).collect())
    }

    /// The index after the last image.
    pub fn end(&self) -> usize {
        self.0.last().map_or(0, |(image, _)| image.end())
    }

    /// On each axis, for the token at `index`.
    pub fn at(&self, index: usize) -> [usize; 3] {
        let begun = &self.0[..self.0.partition_point(|(image, _)| image.start <= index)];
        match begun.last() {
            None => [index; 3],
            Some((image, lag)) if index >= image.end() => [index - lag - lag_of(image.grid); 3],
            Some((image, lag)) => {
                let (first, own) = (image.start - lag, index - image.start);
                [first, first + own / image.grid.columns, first + own % image.grid.columns]
            }
        }
    }
}

fn lag_of(grid: TokenGrid) -> usize {
    grid.tokens() - grid.rows.max(grid.columns)
}

/// Rows that take the place of a chunk's embeddings, from its row `first` on.
#[derive(Clone, Copy, Debug)]
pub struct Embeddings<'a> {
    pub first: usize,
    /// Of each row: that of the embedding table.
    pub width: usize,
    pub values: &'a [f32],
}

impl Embeddings<'_> {
    pub fn rows(&self) -> usize {
        self.values.len() / self.width
    }

    /// Fills rows of a residual that is `residual_width` wide with its rows from `skipped` on, each repeated.
    pub fn spread(&self, skipped: usize, residual: &mut [f32], residual_width: usize) {
        let rows = self.values.chunks_exact(self.width).skip(skipped);
        for (streams, row) in residual.chunks_exact_mut(residual_width).zip(rows) {
            streams.chunks_exact_mut(self.width).for_each(|stream| stream.copy_from_slice(row));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_goes_on_after_the_longer_side_of_each_image() {
        let span = |start, rows, columns| ImageSpan { start, grid: TokenGrid { rows, columns } };
        let positions = RopePositions::new(&[span(2, 2, 3), span(9, 2, 1)]);
        let first = [[2, 2, 2], [2, 2, 3], [2, 2, 4], [2, 3, 2], [2, 3, 3], [2, 3, 4]];
        let wanted = [&[[0; 3], [1; 3]][..], &first, &[[5; 3], [6, 6, 6], [6, 7, 6], [8; 3]]].concat();
        assert_eq!(Vec::from_iter((0..12).map(|index| positions.at(index))), wanted);
    }
}
