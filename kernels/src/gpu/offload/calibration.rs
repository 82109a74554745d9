//! Measures at load what an expert costs the link and the CPU. The shares of decode and of prompts both follow from it.

use std::collections::HashMap;
use std::slice;
use std::time::Instant;

use super::balance::Balance;
use super::host_experts::HostExperts;
use crate::Result;
use crate::cpu::{Assignment, ChunkWorkers, ExpertLayer, ExpertWorkers, Load};
use crate::gpu::driver::{Address, Driver, Stream};

/// About as many experts as a layer misses in a decode step.
const DECODE_EXPERTS: usize = 3;
const DECODE_ROUNDS: usize = 5;

/// In a prompt an expert is timed with these many rows, and its time taken to be linear in them.
const PROMPT_ROWS: [usize; 2] = [1, 24];
const PROMPT_ROUNDS: usize = 3;

/// Seconds for one expert of a layer. What was not measured is 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// On the link: among the few of a decode step, and in a chunk's long run of them.
    pub link_alone: f32,
    pub link_streamed: f32,
    /// On the link: one token's row to the CPU and its result back.
    pub link_row: f32,
    /// In decode, on all threads together: from RAM, and from their caches.
    pub cpu_cold: f32,
    pub cpu_warm: f32,
    /// In a prompt, on one thread while all work: the expert itself, and each of its rows.
    pub cpu_expert: f32,
    pub cpu_row: f32,
}

pub struct Calibration<'a> {
    driver: &'a dyn Driver,
    spare: Address,
    hosts: &'a [HostExperts],
    layers: &'a [ExpertLayer],
    /// By layer.
    pub costs: Vec<Costs>,
}

fn seconds(work: impl FnOnce()) -> f32 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f32()
}

impl<'a> Calibration<'a> {
    /// # Safety
    /// `spare` has room for any one expert, and nothing else uses it while the result lives.
    pub unsafe fn new(
        driver: &'a dyn Driver,
        spare: Address,
        hosts: &'a [HostExperts],
        layers: &'a [ExpertLayer],
    ) -> Self {
        let costs = vec![Costs::default(); hosts.len()];
        Calibration { driver, spare, hosts, layers, costs }
    }

    /// Seconds for the expert in each of these homes to cross the link.
    fn time_link(&self, host: &HostExperts, homes: &[usize]) -> Result<f32> {
        let start = Instant::now();
        // SAFETY: a home holds an expert, and the caller of `new` vouched for `spare`.
        homes.iter().try_for_each(|&home| unsafe {
            let expert = slice::from_raw_parts(host.home_address(home) as *const u8, host.shape.bytes);
            self.driver.send(Stream::Compute, self.spare, expert)
        })?;
        self.driver.synchronize()?;
        Ok(start.elapsed().as_secs_f32() / homes.len() as f32)
    }

    /// Each layer's best times. Every round takes other experts, which no cache holds.
    pub fn measure_decode(&mut self, workers: &mut ExpertWorkers) -> Result<()> {
        let mut best = vec![[f32::MAX; 3]; self.hosts.len()];
        for round in 0..DECODE_ROUNDS {
            for ((host, layer), best) in self.hosts.iter().zip(self.layers).zip(&mut best) {
                if host.homes == 0 {
                    *best = [0.0; 3];
                    continue;
                }
                let experts: [usize; DECODE_EXPERTS] =
                    std::array::from_fn(|index| (round * DECODE_EXPERTS + index) % host.homes);
                let link = self.time_link(host, &experts)?;
                let work = experts.map(|expert| Assignment { expert, token: 0, weight: 1.0 });
                let (input, mut output) = (vec![1.0; host.stacks.gate.columns], vec![0.0; host.stacks.down.rows]);
                let [cold, warm] = [(); 2].map(|()| {
                    seconds(|| workers.run(layer, &input, &work, &mut output, || {})) / DECODE_EXPERTS as f32
                });
                *best = [best[0].min(link), best[1].min(cold), best[2].min(warm)];
            }
        }
        for (costs, best) in self.costs.iter_mut().zip(best) {
            [costs.link_alone, costs.cpu_cold, costs.cpu_warm] = best;
        }
        Ok(())
    }

    /// Once for each kind of layer, since this takes far longer.
    pub fn measure_prompts(&mut self, workers: &mut ChunkWorkers) -> Result<()> {
        let mut by_kind = HashMap::new();
        for (index, (host, layer)) in
            self.hosts.iter().zip(self.layers).enumerate().filter(|(_, (host, _))| host.homes > 0)
        {
            let formats = [&host.stacks.gate, &host.stacks.up, &host.stacks.down].map(|stack| stack.format);
            let kind = (formats, host.shape.bytes);
            let [link, few, many] = match by_kind.get(&kind) {
                Some(&times) => times,
                None => self.time_chunk(workers, host, layer)?,
            };
            by_kind.insert(kind, [link, few, many]);
            // Noise must not make rows seem free.
            let cpu_row = (many - few).max(few / 2.0) / (PROMPT_ROWS[1] - PROMPT_ROWS[0]) as f32;
            let row_bytes = (layer.stacks.gate.columns + layer.stacks.down.rows) * size_of::<f32>();
            self.costs[index] = Costs {
                link_streamed: link,
                link_row: link * row_bytes as f32 / host.shape.bytes as f32,
                cpu_expert: (few - cpu_row * PROMPT_ROWS[0] as f32).max(0.0),
                cpu_row,
                ..self.costs[index]
            };
        }
        Ok(())
    }

    /// An expert's best time on the link, and on one thread with each of [`PROMPT_ROWS`].
    fn time_chunk(&self, workers: &mut ChunkWorkers, host: &HostExperts, layer: &ExpertLayer) -> Result<[f32; 3]> {
        // Two for each thread.
        let experts: Vec<_> = (0..host.homes).cycle().take(2 * workers.threads()).collect();
        let rows = experts.len() * PROMPT_ROWS[1];
        let (inputs, mut results) =
            (vec![1.0; rows * layer.stacks.gate.columns], vec![1.0; rows * layer.stacks.down.rows]);
        let mut best = [f32::MAX; 3];
        for _ in 0..PROMPT_ROUNDS {
            best[0] = best[0].min(self.time_link(host, &experts)?);
            for (rows, best) in PROMPT_ROWS.into_iter().zip(&mut best[1..]) {
                let loads: Vec<_> = experts.iter().map(|&expert| Load { expert, rows }).collect();
                *best = best.min(seconds(|| workers.run(layer, &loads, &inputs, &mut results)) / 2.0);
            }
        }
        Ok(best)
    }

    /// By layer, after [`Calibration::measure_decode`].
    pub fn balances(&self, runs_ahead: bool) -> Vec<Balance> {
        let balance = |(costs, host): (&Costs, &HostExperts)| Balance {
            link: costs.link_alone,
            cpu_cold: costs.cpu_cold,
            cpu_warm: costs.cpu_warm.min(costs.cpu_cold),
            card: runs_ahead.then(|| Balance::card_time(host.shape.bytes, self.driver.card().sm_count)),
        };
        self.costs.iter().zip(self.hosts).map(balance).collect()
    }

    /// After [`Calibration::measure_decode`]: the link's rate, and the CPU's from RAM and from its caches, in GB/s.
    pub fn decode_rates(&self) -> [f32; 3] {
        let bytes = self.hosts.iter().filter(|host| host.homes > 0).map(|host| host.shape.bytes).sum::<usize>() as f32;
        let times: [fn(&Costs) -> f32; 3] = [|costs| costs.link_alone, |costs| costs.cpu_cold, |costs| costs.cpu_warm];
        times.map(|time| bytes / 1e9 / self.costs.iter().map(time).sum::<f32>().max(f32::MIN_POSITIVE))
    }
}
