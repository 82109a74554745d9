//! Tensors as views of mapped files.

use std::ops::Range;

use strata_kernels::network::Bytes;
use strata_kernels::quant::Format;

/// Rows of `dims[0]` values. They may lie in several pieces, so that reordering or joining them copies nothing.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// In GGUF's order: the first is contiguous.
    pub dims: Vec<usize>,
    pub format: Format,
    /// Runs of whole rows, each with the number of its first row.
    pieces: Vec<(usize, Bytes)>,
}

impl Tensor {
    pub fn new(dims: Vec<usize>, format: Format, bytes: Bytes) -> Tensor {
        Tensor { dims, format, pieces: vec![(0, bytes)] }
    }

    pub fn from_values(dims: Vec<usize>, values: &[f32]) -> Tensor {
        Tensor::new(dims, Format::F32, bytemuck::cast_slice(values).to_vec().into())
    }

    /// The rows of `parts` one after another. There is at least one part, and all agree in format and columns.
    pub fn join(parts: &[Tensor]) -> Tensor {
        let (mut rows, mut pieces) = (0, Vec::new());
        for part in parts {
            pieces.extend(part.pieces.iter().map(|(first, bytes)| (rows + first, bytes.clone())));
            rows += part.rows();
        }
        Tensor { dims: vec![parts[0].columns(), rows], format: parts[0].format, pieces }
    }

    pub fn columns(&self) -> usize {
        self.dims[0]
    }

    pub fn rows(&self) -> usize {
        self.dims[1..].iter().product()
    }

    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.columns())
    }

    pub fn byte_count(&self) -> usize {
        self.rows() * self.row_bytes()
    }

    /// Trailing dimensions of 1 do not count.
    pub fn has_dims(&self, dims: &[usize]) -> bool {
        (0..dims.len().max(self.dims.len()))
            .all(|axis| dims.get(axis).unwrap_or(&1) == self.dims.get(axis).unwrap_or(&1))
    }

    fn piece_of(&self, row: usize) -> usize {
        self.pieces.partition_point(|(first, _)| *first <= row) - 1
    }

    pub fn row(&self, row: usize) -> &[u8] {
        let (first, bytes) = &self.pieces[self.piece_of(row)];
        &bytes[(row - first) * self.row_bytes()..][..self.row_bytes()]
    }

    pub fn slice_rows(&self, rows: Range<usize>) -> Tensor {
        let row_bytes = self.row_bytes();
        let overlapping = self.pieces[self.piece_of(rows.start)..].iter().take_while(|(first, _)| *first < rows.end);
        let pieces = overlapping.map(|(first, bytes)| {
            let start = rows.start.max(*first);
            let end = bytes.len().min((rows.end - first) * row_bytes);
            (start - rows.start, bytes.slice((start - first) * row_bytes..end))
        });
        Tensor { dims: vec![self.columns(), rows.len()], format: self.format, pieces: pieces.collect() }
    }

    /// The given runs of rows, one after another.
    pub fn gather_rows(&self, runs: impl Iterator<Item = Range<usize>>) -> Tensor {
        Tensor::join(&runs.map(|run| self.slice_rows(run)).collect::<Vec<_>>())
    }

    pub fn pieces(&self) -> impl Iterator<Item = &Bytes> {
        self.pieces.iter().map(|(_, bytes)| bytes)
    }

    /// Whether all rows lie in one aligned run.
    pub fn is_contiguous(&self) -> bool {
        let alignment = if self.format.is_quantized() { 1 } else { self.format.block_bytes() };
        matches!(&self.pieces[..], [(_, bytes)] if bytes.as_ptr().addr().is_multiple_of(alignment))
    }

    /// All rows in one aligned run, which is a copy unless they lie so already.
    pub fn contiguous(&self) -> Bytes {
        if self.is_contiguous() {
            return self.pieces[0].1.clone();
        }
        let copy = self.pieces().map(|bytes| &bytes[..]).collect::<Vec<_>>().concat();
        self.release();
        copy.into()
    }

    pub fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns()];
        for (first, bytes) in &self.pieces {
            let count = bytes.len() / self.row_bytes() * self.columns();
            self.format.decode(bytes, &mut values[first * self.columns()..][..count]);
        }
        values
    }

    /// Lets the mapped pages leave RAM.
    pub fn release(&self) {
        self.pieces().for_each(Bytes::release);
    }
}

/// A tensor that is yet to be made, a few rows at a time.
pub struct Recipe {
    pub name: String,
    pub dims: Vec<usize>,
    pub format: Format,
    pub fill: Fill,
}

/// Writes the given rows. The same rows always get the same bytes.
pub type Fill = Box<dyn Fn(Range<usize>, &mut [u8]) + Sync>;

impl Recipe {
    /// `source`, stored as `format`, which is its own or one of [`Format::ENCODABLE`].
    pub fn recode(name: String, source: Tensor, format: Format) -> Recipe {
        let dims = source.dims.clone();
        let fill = move |rows, bytes: &mut [u8]| {
            let part = source.slice_rows(rows);
            if format == part.format {
                bytes.copy_from_slice(&part.contiguous());
            } else {
                format.encode(&part.values(), bytes).expect("the format is encodable");
            }
            part.release();
        };
        Recipe { name, dims, format, fill: Box::new(fill) }
    }

    pub fn rows(&self) -> usize {
        self.dims[1..].iter().product()
    }

    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.dims[0])
    }

    pub fn byte_count(&self) -> usize {
        self.rows() * self.row_bytes()
    }

    /// The runs of rows that are made at once: about a million values each, whatever the number of threads.
    pub fn batches(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (rows, step) = (self.rows(), (1usize << 20).div_ceil(self.dims[0]));
        (0..rows).step_by(step).map(move |start| start..rows.min(start + step))
    }

    pub fn make(&self) -> Tensor {
        let mut bytes = vec![0; self.byte_count()];
        for rows in self.batches() {
            let part = &mut bytes[rows.start * self.row_bytes()..rows.end * self.row_bytes()];
            (self.fill)(rows, part);
        }
        Tensor::new(self.dims.clone(), self.format, bytes.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_keep_their_values_through_gathering_and_slicing() {
        let values: Vec<f32> = (0..12).map(|value| value as f32).collect();
        let gathered = Tensor::from_values(vec![2, 6], &values).gather_rows([4..6, 0..1, 1..4].into_iter());
        assert_eq!(gathered.values(), [8., 9., 10., 11., 0., 1., 2., 3., 4., 5., 6., 7.]);
        let slice = gathered.slice_rows(1..4);
        assert_eq!(slice.values(), [10., 11., 0., 1., 2., 3.]);
        assert_eq!(slice.row(2), bytemuck::cast_slice::<f32, u8>(&[2., 3.]));
        assert_eq!(&slice.contiguous()[..], bytemuck::cast_slice::<f32, u8>(&slice.values()));
    }
}
