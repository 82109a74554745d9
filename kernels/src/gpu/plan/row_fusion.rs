//! Fusion between matmuls in a prompt: one's results are combined and the next one's input is prepared in one pass over
//! the rows, while they are in registers or in the cache.

use crate::gpu::abi::Epilogue;
use crate::gpu::ops::rows::RowEpilogueArgs;
use crate::gpu::ops::{Combine, Piece, Prologue, Step};
use crate::network::Buffer;

/// Takes a pass's pieces in order, and gives its steps.
pub struct RowFusion {
    rows: usize,
    /// The last piece, if it was a combine. The next piece decides how it is launched.
    held: Option<(Combine, Buffer)>,
    /// A combine that a norm has seen but its buffer has not. The next combine makes up for it.
    deferred: Option<Combine>,
}

impl RowFusion {
    pub fn new(rows: usize) -> RowFusion {
        RowFusion { rows, held: None, deferred: None }
    }

    /// `op` labels any launch that this makes.
    pub fn push(&mut self, piece: Piece, op: usize, steps: &mut Vec<Step>) {
        match piece {
            Piece::Prologue(prologue, source) => steps.push(self.launch(Some((prologue, source)), op)),
            Piece::Combine(combine, target) => {
                self.flush(op, steps);
                self.held = Some((combine, target));
            }
            Piece::Step(step) => {
                self.flush(op, steps);
                steps.push(step);
            }
        }
    }

    /// Launches a held combine by itself.
    pub fn flush(&mut self, op: usize, steps: &mut Vec<Step>) {
        if self.held.is_some() {
            steps.push(self.launch(None, op));
        }
    }

    fn launch(&mut self, prologue: Option<(Prologue, Buffer)>, op: usize) -> Step {
        let ((combine, target), (prologue, source)) = (self.held.take().unzip(), prologue.unzip());
        let earlier = self.deferred.take_if(|_| combine.is_some()).unwrap_or_default();
        let combine = combine.unwrap_or_default();
        let arguments = RowEpilogueArgs { earlier, combine, prologue: prologue.unwrap_or_default() };
        let in_registers = target == source && arguments.fits_registers();
        if in_registers && combine.kept_weights.0 != 0 {
            let epilogue = Epilogue { weights: combine.kept_weights, ..combine.epilogue };
            self.deferred = Some(Combine { epilogue, ..combine });
        }
        Step::Launch(arguments.launch(self.rows, op, in_registers))
    }
}
