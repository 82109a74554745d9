//! Rings that keep a sequence's last few rows of a buffer, for convolutions and pooling.

use super::{Launch, Lowering};
use crate::Result;
use crate::backend::MAX_DECODE_ROWS;
use crate::gpu::abi::{Ptr, Rows, StepRow, device_structs, family};
use crate::network::Convolution;

family!(REMEMBER = "common/remember.cu", { remember(RememberArgs) });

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

impl Lowering<'_> {
    /// The ring also has room for a step's rows, or a chunk's tail and the row before it, so a kernel may write those
    /// while it still reads.
    pub(super) fn history(&mut self, rows: Rows, reach: usize) -> History {
        let length = (reach + MAX_DECODE_ROWS + 1).next_power_of_two();
        History {
            rows,
            ring: self.program.state("history", self.op, length * rows.width as usize),
            length: length as i32,
        }
    }

    pub(super) fn filter(&mut self, convolution: &Convolution) -> Filter {
        Filter { weights: self.program.vector(&convolution.weights), dilation: convolution.dilation as i32 }
    }

    pub(super) fn remember(&mut self, history: History, reach: usize) -> Result<()> {
        let count = if self.is_prompt() { reach + self.tail() } else { self.rows };
        self.remember_before(history, count, self.rows)
    }

    /// Keeps up to `count` of the step's rows before row `end`, and at least one.
    pub(super) fn remember_before(&mut self, history: History, count: usize, end: usize) -> Result<()> {
        let rows = end.saturating_sub(count.max(1))..end;
        let arguments = RememberArgs { history, steps: self.program.steps(), first_row: rows.start as i32 };
        let launch = Launch::new([(history.rows.width as usize).div_ceil(256), rows.len()], 256);
        self.launch((&REMEMBER, "remember"), &[], launch, &arguments)
    }
}
