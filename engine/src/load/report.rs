//! The lines that say where the memory went.

use strata_kernels::backend::{CacheFootprint, KvType, PAGE_TOKENS};

use super::budget::MemoryBudget;
use super::plan::Plan;
use super::sizes::{mib, parts};
use super::split::Slice;
use crate::models::Facts;

/// With several cards, each line names its own.
pub fn lines(slices: &[Slice], facts: &Facts) -> Vec<String> {
    let (mut lines, mut layer) = (Vec::new(), 0);
    for Slice { device, network, plan } in slices {
        let mut own = plan.lines(facts);
        if let ([index], 2..) = (&device.description().cards[..], slices.len()) {
            let first = layer;
            layer += network.cuts_between_layers().len() + 1;
            own.insert(0, format!("{} has layers {first} to {}", device.description().name, layer - 1));
            own.iter_mut().for_each(|line| *line = format!("card {index}: {line}"));
        }
        lines.extend(own);
    }
    if facts.ngram_table_bytes > 0 {
        lines.push(format!("memory: the n-gram table of {} stays in its file", mib(facts.ngram_table_bytes as usize)));
    }
    lines
}

impl Plan {
    fn lines(&self, facts: &Facts) -> Vec<String> {
        let Plan { limits, footprint, .. } = self;
        let of = match self.budget {
            Some(MemoryBudget::Ram(available)) => format!(" of RAM, with {} available", mib(available)),
            Some(budget @ MemoryBudget::Vram { free, .. }) => {
                format!(
                    " of VRAM, with {} free and {} usable{}",
                    mib(free),
                    mib(budget.bytes()),
                    budget.beside_driver()
                )
            }
            None => String::new(),
        };
        let kv = if limits.kv == KvType::F16 { "f16" } else { "int8" };
        let mut sizes = format!(
            "limits: context {}, chunk {}, batch {}, {kv} KV cache of {} tokens",
            limits.context,
            limits.chunk,
            limits.sequences,
            limits.pages * PAGE_TOKENS
        );
        if facts.recurrent {
            sizes += &format!(", {} checkpoints", limits.checkpoints);
        }
        let mut lines = vec![format!("memory: {}{of}: {}", mib(footprint.total()), parts(footprint)), sizes];
        if footprint.spilled_kv > 0 {
            let (tokens, bytes) = (limits.spilled_pages() * PAGE_TOKENS, mib(footprint.spilled_kv));
            lines.push(format!("memory: {tokens} tokens of the KV cache take {bytes} of pinned RAM"));
        }
        if footprint.spilled_state > 0 {
            let (count, bytes) = (limits.spilled_checkpoints, mib(footprint.spilled_state));
            lines.push(format!("memory: {count} of the checkpoints take {bytes} of pinned RAM"));
        }
        if let Some(cache) = footprint.cache {
            let CacheFootprint { experts, slots, prompt_slots, homes, anchors, .. } = cache;
            lines.push(format!(
                "experts: {} in pinned RAM; VRAM holds {slots} of each layer's {experts}, and {prompt_slots} during the \
                 largest chunk",
                mib(cache.host_bytes),
            ));
            if homes < experts {
                let on_disk = cache.on_disk();
                lines.push(format!(
                    "experts: of each layer's, RAM holds {homes}, only VRAM {anchors}, and only the file {on_disk}"
                ));
            }
        }
        lines.extend(self.notes.iter().map(|note| format!("note: {note}")));
        lines
    }
}
