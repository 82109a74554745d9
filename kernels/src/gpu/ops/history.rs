//! Rings that keep a sequence's last few rows of a buffer, for convolutions and pooling.

use super::builder::{Builder, moving};
use super::step::Grid;
use crate::Result;
use crate::backend::MAX_DECODE_ROWS;
use crate::gpu::abi::{Ptr, Rows, StepRow, device_structs};
use crate::gpu::jit::family;
use crate::network::Convolution;

family!(FAMILY = "common/remember.cu", { remember(RememberArgs) });

device_structs! {
    struct History {
        /// This step's.
        rows: Rows,
        /// `[state slots, length, width]`, by position.
        ring: Ptr<f32>,
        /// A power of two.
        length: i32,
    }

    struct Filter {
        /// `[channels, taps]`.
        weights: Ptr<f32>,
        dilation: i32,
    }

    struct RememberArgs {
        history: History,
        steps: Ptr<StepRow>,
        first_row: i32,
    }
}

/// How many tokens back a convolution looks.
pub fn reach(convolution: &Convolution) -> usize {
    (convolution.taps - 1) * convolution.dilation
}

/// The ring also has room for a step's rows, or a chunk's tail and the row before it, so a kernel may write those
/// while it still reads.
pub fn history(builder: &mut Builder, rows: Rows, reach: usize) -> History {
    let length = (reach + MAX_DECODE_ROWS + 1).next_power_of_two();
    History {
        rows,
        ring: builder.resources.state("history", builder.op, length * rows.width as usize),
        length: length as i32,
    }
}

pub fn filter(builder: &mut Builder, convolution: &Convolution) -> Filter {
    Filter { weights: builder.resources.vector(&convolution.weights), dilation: convolution.dilation as i32 }
}

/// Keeps what later steps need of this one's rows.
pub fn remember(builder: &mut Builder, history: History, reach: usize) -> Result<()> {
    let count = if builder.is_prompt() { reach + builder.tail() } else { builder.rows };
    remember_before(builder, history, count, builder.rows)
}

/// Keeps up to `count` of the step's rows before row `end`, and at least one.
pub fn remember_before(builder: &mut Builder, history: History, count: usize, end: usize) -> Result<()> {
    let rows = end.saturating_sub(count.max(1))..end;
    let arguments = RememberArgs { history, steps: builder.step_rows(), first_row: rows.start as i32 };
    let grid = Grid::new([(history.rows.width as usize).div_ceil(256), rows.len()], 256);
    builder.launch((&FAMILY, "remember"), &[], grid, &arguments, moving(2 * rows.len(), &[history.rows]))
}
