//! The CPU back end: int8 vector code, chosen at run time, on a pool of threads.

mod attention;
mod bandwidth;
mod buffers;
mod chunk_workers;
mod cores;
mod delta_net;
mod dense;
mod encoder;
mod experts;
mod hyper_connection;
mod indexer;
mod join;
mod layouts;
mod loaded;
mod math;
mod matmuls;
mod memory;
mod ngram;
mod pool;
mod read_ahead;
mod recurrent;
mod routing;
mod sample;
mod scratch;
mod simd;
mod state;
mod step;
#[cfg(test)]
mod tests;
mod trail;
mod workers;

use std::collections::HashMap;
use std::mem::discriminant;

pub(crate) use chunk_workers::{ChunkWorkers, Load};
pub use cores::prefer_fast_cores;
pub use simd::Isa;
pub use simd::prefetch;
pub(crate) use workers::{Assignment, ExpertLayer, ExpertWorkers};

use crate::Result;
use crate::backend::{Backend, Description, Device, Footprint, Limits};
use crate::network::{Attention, Network, Op};
use buffers::Buffers;
use loaded::Loaded;
use matmuls::Activations;
use pool::Pool;
use scratch::Scratch;
use state::State;

/// The processor as a device. Its threads start when a network is loaded.
#[derive(Clone, Debug)]
pub struct Cpu {
    isa: Isa,
    threads: usize,
    description: Description,
}

impl Cpu {
    /// With the fastest instruction set. The default is a thread for each fast core that the process may use.
    pub fn new(threads: Option<usize>) -> Cpu {
        Cpu::with_isa(Isa::available()[0], threads)
    }

    pub fn with_isa(isa: Isa, threads: Option<usize>) -> Cpu {
        let threads = threads.unwrap_or_else(cores::usual_threads).max(1);
        let name = format!("{}, {threads} thread{}", processor_name(), if threads == 1 { "" } else { "s" });
        let description = Description {
            backend: "cpu",
            cards: Vec::new(),
            name,
            kernels: isa.to_string(),
            compiler: None,
            free_vram: None,
            driver_vram: 0,
            unified_memory: false,
            architecture: None,
            sm_count: None,
            prompt_activations: None,
        };
        Cpu { isa, threads, description }
    }

    /// How many bytes of RAM its threads read in a second, measured now.
    pub fn ram_bandwidth(&self) -> Result<f64> {
        bandwidth::measure(&mut Pool::new(self.isa, self.threads)?)
    }

    /// The bytes that an operation needs for each token of a chunk, beside the buffers.
    fn workspace_bytes(&self, op: &Op) -> usize {
        let input = |columns, format| Activations::row_bytes(self.isa, columns, format);
        match op {
            Op::Project(op) => {
                op.matmuls.iter().map(|(matrix, _)| input(matrix.columns, matrix.format)).max().unwrap_or(0)
            }
            Op::FeedForward(op) => {
                [&op.weights.gate, &op.weights.down].map(|m| input(m.columns, m.format)).iter().sum()
            }
            Op::Experts(op) => {
                let (gate, down) = (&op.routed.gate, &op.routed.down);
                // The plain prefill path keeps the gate's and the up matrix's matmuls too.
                let slot = input(down.columns, down.format) + 2 * gate.rows * size_of::<f32>();
                input(gate.columns, gate.format)
                    + (gate.columns + gate.count) * size_of::<f32>()
                    + (op.chosen + 1) * slot
            }
            Op::Join(op) => join::workspace_bytes(self.isa, op),
            Op::HyperConnection(op) => hyper_connection::workspace_bytes(self.isa, op),
            _ => 0,
        }
    }
}

impl Device for Cpu {
    fn description(&self) -> &Description {
        &self.description
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        limits.validate(network)?;
        // Operations of one kind share a workspace.
        let mut workspaces = HashMap::new();
        for op in &network.body {
            let bytes = match op {
                Op::Attention(Attention { indexer: Some(op), .. }) => indexer::workspace_bytes(op, limits),
                _ => self.workspace_bytes(op) * limits.buffer_rows(),
            };
            let most = workspaces.entry(discriminant(op)).or_insert(0);
            *most = bytes.max(*most);
        }
        Ok(Footprint {
            weights: network.matrix_bytes(),
            kv: network.body.iter().map(|op| State::kv_bytes(op, limits)).sum(),
            state: network.body.iter().map(|op| State::slot_bytes(op, limits)).sum(),
            scratch: Buffers::lengths(network, limits).sum::<usize>() * size_of::<f32>()
                + workspaces.values().sum::<usize>()
                + network.encoder.as_deref().map_or(0, encoder::bytes),
            spilled_kv: 0,
            spilled_state: 0,
            pinned_encoder: 0,
            cache: None,
        })
    }

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Loaded::new(network, limits, Pool::new(self.isa, self.threads)?)?))
    }
}

#[cfg(target_arch = "x86_64")]
fn processor_name() -> String {
    let words = (0x8000_0002..=0x8000_0004).map(std::arch::x86_64::__cpuid).flat_map(|r| [r.eax, r.ebx, r.ecx, r.edx]);
    let bytes: Vec<u8> = words.flat_map(u32::to_le_bytes).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).trim().to_owned()
}

#[cfg(not(target_arch = "x86_64"))]
fn processor_name() -> String {
    std::env::consts::ARCH.to_owned()
}
