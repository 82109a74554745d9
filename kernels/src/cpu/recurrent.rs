//! What the operations with state outside the KV pages share: state slots, and causal convolutions.

use std::ops::Range;

use super::memory::Aligned;
use super::simd::Floats;
use crate::Result;
use crate::backend::{self, Limits, Row};
use crate::network::Convolution;

/// One operation's state, for each sequence and checkpoint, and then a spare for each sequence.
pub(super) struct Slots {
    pub values: Aligned<f32>,
    /// Values in a slot.
    pub length: usize,
    first_spare: usize,
}

impl Slots {
    pub fn count(limits: &Limits) -> usize {
        limits.state_slots() + limits.sequences
    }

    pub fn new(length: usize, limits: &Limits) -> Result<Slots> {
        let values = Aligned::try_zeroed(length.saturating_mul(Slots::count(limits)), "one layer's recurrent state")?;
        Ok(Slots { values, length, first_spare: limits.state_slots() })
    }

    pub fn save(&mut self, sequence: usize) {
        self.copy(sequence, self.first_spare + sequence);
    }

    pub fn restore(&mut self, sequence: usize) {
        self.copy(self.first_spare + sequence, sequence);
    }

    /// Exchanges a sequence's state with its spare.
    pub fn swap(&mut self, sequence: usize) {
        let (own, spares) = self.values.split_at_mut(self.first_spare * self.length);
        let part = sequence * self.length..(sequence + 1) * self.length;
        own[part.clone()].swap_with_slice(&mut spares[part]);
    }

    pub fn bytes(&mut self, slot: usize) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.values[slot * self.length..][..self.length])
    }

    pub fn copy(&mut self, from: usize, to: usize) {
        self.values.copy_within(from * self.length..(from + 1) * self.length, to * self.length);
    }

    /// Finds the sequences of a step, and empties the state of those that start over.
    pub fn begin(&mut self, rows: &[Row]) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for own in backend::runs(rows) {
            let (first, state) = (runs.last().map_or(0, |run| run.rows.end), own[0].sequence * self.length);
            if own[0].position == 0 {
                self.values[state..][..self.length].fill(0.0);
            }
            runs.push(Run { rows: first..first + own.len(), state });
        }
        runs
    }
}

/// One sequence's part of a step.
pub(super) struct Run {
    pub rows: Range<usize>,
    /// Where its state starts in [`Slots::values`].
    pub state: usize,
}

impl Run {
    /// Its rows of a buffer.
    #[inline(always)]
    pub fn of<'a>(&self, buffer: &'a [f32], width: usize) -> &'a [f32] {
        &buffer[self.rows.start * width..self.rows.end * width]
    }
}

/// How many tokens back a convolution's first tap is.
pub(super) fn reach(convolution: &Convolution) -> usize {
    (convolution.taps - 1) * convolution.dilation
}

/// A convolution, which tasks run on some neighbouring channels each.
///
/// `inputs` is a run's rows, with all channels. `history` is the `reach` rows before them, with the task's channels.
pub(super) struct Taps {
    /// `[taps, channels]`.
    weights: Vec<f32>,
    pub channels: usize,
    pub reach: usize,
    dilation: usize,
}

impl Taps {
    pub fn new(convolution: &Convolution) -> Taps {
        let &Convolution { ref weights, taps, dilation } = convolution;
        let by_tap = (0..taps).flat_map(|tap| weights.iter().skip(tap).step_by(taps));
        Taps { weights: by_tap.copied().collect(), channels: weights.len() / taps, reach: reach(convolution), dilation }
    }

    /// Fills `output`, which is whole vectors, with the SiLU of a token's convolution from channel `first` on.
    #[inline(always)]
    pub fn activate<F: Floats>(&self, history: &[f32], inputs: &[f32], token: usize, first: usize, output: &mut [f32]) {
        let count = output.len();
        output.fill(0.0);
        for (tap, weights) in self.weights.chunks_exact(self.channels).enumerate() {
            let row = token + tap * self.dilation;
            let input = match row.checked_sub(self.reach) {
                Some(row) => &inputs[row * self.channels + first..][..count],
                None => &history[row * count..][..count],
            };
            let factors = input.chunks_exact(F::LANES).zip(weights[first..][..count].chunks_exact(F::LANES));
            for (sums, (input, weights)) in output.chunks_exact_mut(F::LANES).zip(factors) {
                F::load(input).mul_add(F::load(weights), F::load(sums)).store(sums);
            }
        }
        for sums in output.chunks_exact_mut(F::LANES) {
            F::load(sums).silu().store(sums);
        }
    }

    /// Moves the history of some channels past the inputs.
    pub fn remember(&self, history: &mut [f32], inputs: &[f32], channels: Range<usize>) {
        let new_rows = self.reach.min(inputs.len() / self.channels);
        history.copy_within(new_rows * channels.len().., 0);
        let newest_first = history.rchunks_exact_mut(channels.len()).zip(inputs.rchunks_exact(self.channels));
        newest_first.for_each(|(kept, input)| kept.copy_from_slice(&input[channels.clone()]));
    }
}
