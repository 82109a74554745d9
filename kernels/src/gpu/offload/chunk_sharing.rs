//! The CPU's part of a prompt chunk's absent experts, and the measurements that size it.

use std::collections::HashMap;
use std::time::Instant;

use super::host_experts::HostExperts;
use crate::Result;
use crate::backend::Offload;
use crate::cpu::{ChunkWorkers, ExpertLayer, Load};
use crate::gpu::driver::{Address, Driver, Stream};
use crate::gpu::lower::ChunkRows;

/// An expert is timed with these many rows, and its time taken to be linear in them.
const TRIAL_ROWS: [usize; 2] = [1, 24];
const TRIAL_ROUNDS: usize = 3;

/// Seconds to wake the threads, and to pass the rows to and fro.
const START_TIME: f32 = 1e-4;

/// The weight of the last layer in [`ChunkSharing::pace`].
const PACE_GAIN: f32 = 0.25;

/// In seconds.
#[derive(Clone, Copy, Debug, Default)]
struct Costs {
    /// On the link: an expert, and a row there and back.
    expert_sent: f32,
    row_sent: f32,
    /// On one thread, while all work: an expert, and each of its rows.
    expert_multiplied: f32,
    row_multiplied: f32,
    /// Otherwise the thread that sends is held up meanwhile.
    at_once: bool,
}

impl Costs {
    /// What the CPU takes for the first load, for the first two, and so on. Threads end about half a load apart.
    fn cpu_times(self, loads: &[Load], threads: usize) -> impl Iterator<Item = f32> {
        loads.iter().scan(0.0, move |sum, load| {
            let own = self.expert_multiplied + self.row_multiplied * load.rows as f32;
            *sum += own;
            Some(START_TIME + own.max(*sum / threads as f32 + own / 2.0))
        })
    }

    /// How many of the loads the CPU takes, if it may take `most`, and needs `pace` times what it did at load.
    fn quickest_split(self, loads: &[Load], most: usize, threads: usize, pace: f32) -> usize {
        let (mut best, mut rows) = ((0, self.expert_sent * loads.len() as f32), 0);
        for (taken, cpu) in (1..=most).zip(self.cpu_times(loads, threads)) {
            rows += loads[taken - 1].rows;
            let (cpu, link) = (pace * cpu, self.expert_sent * (loads.len() - taken) as f32);
            let time = self.row_sent * rows as f32 + if self.at_once { cpu.max(link) } else { cpu + link };
            if time < best.1 {
                best = (taken, time);
            }
        }
        best.0
    }
}

pub struct ChunkSharing {
    workers: ChunkWorkers,
    layers: Vec<(ExpertLayer, Costs)>,
    rows: ChunkRows,
    /// By the costs if `None`.
    share: Option<f32>,
    /// The CPU's recent times over those that the costs give. The link and other programs take from its RAM's rate.
    pace: f32,
}

impl ChunkSharing {
    /// # Safety
    /// `spare` has room for any one expert, and nothing uses it. `rows` outlive the result.
    pub unsafe fn new(
        offload: &Offload,
        hosts: &[HostExperts],
        layers: Vec<ExpertLayer>,
        rows: ChunkRows,
        driver: &dyn Driver,
        spare: Address,
    ) -> Result<ChunkSharing> {
        let (mut workers, share) = (ChunkWorkers::new(offload.threads)?, offload.prompt_cpu_share);
        let (mut by_kind, mut costed) = (HashMap::new(), Vec::new());
        for (host, layer) in hosts.iter().zip(layers) {
            let formats = [&host.stacks.gate, &host.stacks.up, &host.stacks.down].map(|stack| stack.format);
            let kind = (formats, host.shape.bytes, host.is_pinned());
            if share.is_none() && !by_kind.contains_key(&kind) {
                // SAFETY: the caller vouches for `spare`.
                by_kind.insert(kind, unsafe { measure(&mut workers, host, &layer, driver, spare)? });
            }
            costed.push((layer, by_kind.get(&kind).copied().unwrap_or_default()));
        }
        Ok(ChunkSharing { workers, layers: costed, rows, share, pace: 1.0 })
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
            None => self.layers[layer].1.quickest_split(loads, most, self.workers.threads(), self.pace),
        }
    }

    /// # Safety
    /// The loads are those that [`ChunkSharing::count`] took. The card has written their inputs, and does not read the
    /// results meanwhile.
    pub unsafe fn multiply(&mut self, layer: usize, loads: &[Load]) {
        let ((layer, costs), start) = (&self.layers[layer], Instant::now());
        let rows: usize = loads.iter().map(|load| load.rows).sum();
        // SAFETY: the caller vouches for both.
        let (inputs, results) = unsafe {
            let ChunkRows { inputs, results, .. } = self.rows;
            (inputs.view(rows * layer.stacks.gate.columns), results.fill(rows * layer.stacks.down.rows))
        };
        self.workers.run(layer, loads, inputs, results);
        // A CPU that was too slow to get anything is tried again in time.
        let expected = costs.cpu_times(loads, self.workers.threads()).last();
        let pace = expected.map_or(1.0, |expected| start.elapsed().as_secs_f32() / expected);
        self.pace += PACE_GAIN * (pace - self.pace);
    }
}

/// # Safety
/// As for [`ChunkSharing::new`].
unsafe fn measure(
    workers: &mut ChunkWorkers,
    host: &HostExperts,
    layer: &ExpertLayer,
    driver: &dyn Driver,
    spare: Address,
) -> Result<Costs> {
    let (threads, columns, outputs) = (workers.threads(), layer.stacks.gate.columns, layer.stacks.down.rows);
    let count = 2 * threads;
    let (inputs, mut results) =
        (vec![1.0; count * TRIAL_ROWS[1] * columns], vec![1.0; count * TRIAL_ROWS[1] * outputs]);
    // Every round takes the same, so that the best is not held up by a disk.
    let experts = || (0..host.shape.experts).cycle().take(count);
    let (mut link, mut cpu) = (f32::MAX, [f32::MAX; 2]);
    for _ in 0..TRIAL_ROUNDS {
        let moves: Vec<_> = experts().map(|expert| (expert, spare)).collect();
        let start = Instant::now();
        // SAFETY: the caller vouches for `spare`.
        unsafe { host.send(driver, Stream::Compute, &moves)? };
        driver.synchronize()?;
        link = link.min(start.elapsed().as_secs_f32() / count as f32);
        for (rows, best) in TRIAL_ROWS.into_iter().zip(&mut cpu) {
            let loads: Vec<_> = experts().map(|expert| Load { expert, rows }).collect();
            let start = Instant::now();
            workers.run(layer, &loads, &inputs, &mut results);
            *best = best.min(start.elapsed().as_secs_f32() * threads as f32 / count as f32);
        }
    }
    // Noise must not make rows seem free.
    let row_multiplied = (cpu[1] - cpu[0]).max(cpu[0] / 2.0) / (TRIAL_ROWS[1] - TRIAL_ROWS[0]) as f32;
    Ok(Costs {
        expert_sent: link,
        row_sent: link * ((columns + outputs) * size_of::<f32>()) as f32 / host.shape.bytes as f32,
        expert_multiplied: (cpu[0] - row_multiplied * TRIAL_ROWS[0] as f32).max(0.0),
        row_multiplied,
        at_once: host.is_pinned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten threads take 50 µs for an expert and 10 for a row. The link takes 50 for an expert.
    const COSTS: Costs =
        Costs { expert_sent: 5e-5, row_sent: 0.0, expert_multiplied: 5e-4, row_multiplied: 1e-4, at_once: true };

    fn split(costs: Costs, rows: impl IntoIterator<Item = usize>, pace: f32) -> usize {
        let loads: Vec<_> = rows.into_iter().map(|rows| Load { expert: 0, rows }).collect();
        costs.quickest_split(&loads, loads.len(), 10, pace)
    }

    #[test]
    fn both_sides_end_together() {
        // The CPU's 129 take 12.9 ms and 0.6 beside, and the link's 271 take 13.55.
        assert_eq!(split(COSTS, [5; 400], 1.0), 129);
        assert_eq!(split(COSTS, [5; 400], 2.0), 75);
    }

    #[test]
    fn the_link_keeps_what_it_would_finish_before_one_thread_does() {
        assert_eq!(split(COSTS, [1; 14], 1.0), 0);
        assert_eq!(split(COSTS, [300; 400], 1.0), 0);
    }

    #[test]
    fn an_expert_stays_if_its_rows_would_take_as_long_to_cross() {
        assert_eq!(split(Costs { row_sent: 1e-5, ..COSTS }, [6; 400], 1.0), 0);
    }

    #[test]
    fn where_sending_holds_up_the_host_each_expert_goes_to_the_faster_side() {
        let costs = Costs { expert_sent: 1e-4, at_once: false, ..COSTS };
        assert_eq!(split(costs, [[2; 100], [9; 100]].concat(), 1.0), 100);
    }
}
