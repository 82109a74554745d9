//! The CPU's part of a prompt chunk's absent experts.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::calibration::{Calibration, Costs};
use super::shared_workers::{SharedWorkers, lock};
use crate::Result;
use crate::backend::Offload;
use crate::cpu::{ChunkWorkers, ExpertLayer, Load};
use crate::gpu::ops::moe::ChunkRows;

/// Seconds to wake the threads, and to pass the rows to and fro.
const START_TIME: f32 = 1e-4;

/// The weight of the last layer in [`ChunkSharing::pace`].
const PACE_GAIN: f32 = 0.25;

/// What one layer changes [`ChunkSharing::head_start`] by, as a share of the CPU's time in that layer.
const HEAD_START_STEP: f32 = 0.08;

static WORKERS: SharedWorkers<ChunkWorkers> = SharedWorkers::new();

impl Costs {
    /// What the CPU takes for the first load, for the first two, and so on. Threads end about half a load apart.
    fn cpu_times(self, loads: &[Load], threads: usize) -> impl Iterator<Item = f32> {
        loads.iter().scan(0.0, move |sum, load| {
            let own = self.cpu_expert + self.cpu_row * load.rows as f32;
            *sum += own;
            Some(START_TIME + own.max(*sum / threads as f32 + own / 2.0))
        })
    }

    /// How many of the loads the CPU takes, if it may take `most`, and needs `pace` times what it did at load.
    /// See [`ChunkSharing::head_start`].
    fn quickest_split(self, loads: &[Load], most: usize, threads: usize, pace: f32, head_start: f32) -> usize {
        let (mut best, mut rows) = ((0, self.link_streamed * loads.len() as f32), 0);
        for (taken, cpu) in (1..=most).zip(self.cpu_times(loads, threads)) {
            rows += loads[taken - 1].rows;
            let (cpu, link) = (pace * cpu, self.link_streamed * (loads.len() - taken) as f32);
            let time = self.link_row * rows as f32 + (cpu - head_start).max(link);
            if time < best.1 {
                best = (taken, time);
            }
        }
        best.0
    }
}

pub struct ChunkSharing {
    workers: Arc<Mutex<ChunkWorkers>>,
    threads: usize,
    layers: Vec<(ExpertLayer, Costs)>,
    rows: ChunkRows,
    /// By the costs if `None`.
    share: Option<f32>,
    /// The CPU's recent times over those that the costs give. The link and other programs take from its RAM's rate.
    pace: f32,
    /// Seconds by which the CPU may end after the link, since the card then still has its own experts to multiply.
    head_start: f32,
}

impl ChunkSharing {
    /// Measures the costs, unless the share is fixed.
    pub fn new(
        offload: &Offload,
        layers: &[ExpertLayer],
        rows: ChunkRows,
        calibration: &mut Calibration,
    ) -> Result<ChunkSharing> {
        let workers = WORKERS.get_or_start([offload.threads, None], || ChunkWorkers::new(offload.threads))?;
        let (threads, share) = (lock(&workers).threads(), offload.prompt_cpu_share);
        if share.is_none() {
            calibration.measure_prompts(&mut lock(&workers))?;
        }
        let layers = layers.iter().cloned().zip(calibration.costs.iter().copied()).collect();
        Ok(ChunkSharing { workers, threads, layers, rows, share, pace: 1.0, head_start: 0.0 })
    }

    pub fn begin_chunk(&mut self) {
        self.head_start = 0.0;
    }

    /// After the CPU's work on a layer, which took `seconds`. The head start grows until the card has to wait.
    pub fn note_finish(&mut self, seconds: f32, card_waits: bool) {
        let step = HEAD_START_STEP * seconds;
        self.head_start = (self.head_start + if card_waits { -step } else { step }).max(0.0);
    }

    /// How many of a layer's experts the link could bring between its end and the CPU's, in the layer before.
    pub fn spare_transfers(&self, layer: usize) -> usize {
        let each = self.layers[layer].1.link_streamed;
        if each > 0.0 { (self.head_start / each) as usize } else { 0 }
    }

    /// How many of a layer's absent experts the CPU takes. They come with the fewest rows first.
    pub fn count(&self, layer: usize, loads: &[Load]) -> usize {
        let mut room = Some(self.rows.capacity());
        let fits = |load: &&Load| {
            room = room.and_then(|room| room.checked_sub(load.rows));
            room.is_some()
        };
        let most = loads.iter().take_while(fits).count();
        match self.share {
            Some(share) => most.min((share * loads.len() as f32).round() as usize),
            None => self.layers[layer].1.quickest_split(loads, most, self.threads, self.pace, self.head_start),
        }
    }

    /// Returns the seconds that it took.
    ///
    /// # Safety
    /// The loads are those that [`ChunkSharing::count`] took. The card has written their inputs, and does not read the
    /// results meanwhile.
    pub unsafe fn multiply(&mut self, layer: usize, loads: &[Load]) -> f32 {
        let ((layer, costs), start) = (&self.layers[layer], Instant::now());
        let rows: usize = loads.iter().map(|load| load.rows).sum();
        // SAFETY: the caller vouches for both.
        let (inputs, results) = unsafe {
            let ChunkRows { inputs, results, .. } = self.rows;
            (inputs.view(rows * layer.stacks.gate.columns), results.fill(rows * layer.stacks.down.rows))
        };
        if !loads.is_empty() {
            lock(&self.workers).run(layer, loads, inputs, results);
        }
        let seconds = start.elapsed().as_secs_f32();
        // A CPU that was too slow to get anything is tried again in time.
        let expected = costs.cpu_times(loads, self.threads).last();
        let pace = expected.map_or(1.0, |expected| seconds / expected);
        self.pace += PACE_GAIN * (pace - self.pace);
        seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten threads take 50 µs for an expert and 10 for a row. The link takes 50 for an expert.
    const COSTS: Costs = Costs {
        link_streamed: 5e-5,
        link_row: 0.0,
        cpu_expert: 5e-4,
        cpu_row: 1e-4,
        link_alone: 0.0,
        cpu_cold: 0.0,
        cpu_warm: 0.0,
    };

    fn split(costs: Costs, rows: impl IntoIterator<Item = usize>, pace: f32) -> usize {
        let loads: Vec<_> = rows.into_iter().map(|rows| Load { expert: 0, rows }).collect();
        costs.quickest_split(&loads, loads.len(), 10, pace, 0.0)
    }

    #[test]
    fn both_sides_end_together() {
        // The CPU's 129 take 12.9 ms and 0.6 beside, and the link's 271 take 13.55.
        assert_eq!(split(COSTS, [5; 400], 1.0), 129);
        assert_eq!(split(COSTS, [5; 400], 2.0), 75);
    }

    #[test]
    fn the_cpu_goes_on_while_the_card_multiplies() {
        // Each expert that changes sides closes the gap by 0.15 ms.
        assert_eq!(COSTS.quickest_split(&[Load { expert: 0, rows: 5 }; 400], 400, 10, 1.0, 3e-3), 149);
    }

    #[test]
    fn the_link_keeps_what_it_would_finish_before_one_thread_does() {
        assert_eq!(split(COSTS, [1; 14], 1.0), 0);
        assert_eq!(split(COSTS, [300; 400], 1.0), 0);
    }

    #[test]
    fn an_expert_stays_if_its_rows_would_take_as_long_to_cross() {
        assert_eq!(split(Costs { link_row: 1e-5, ..COSTS }, [6; 400], 1.0), 0);
    }
}
