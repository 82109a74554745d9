//! The lines that say where the memory went.

use strata_kernels::backend::{KvType, PAGE_TOKENS};

use super::budget::MemoryBudget;
use super::plan::Plan;
use super::sizes::{mib, parts};
use crate::models::Facts;

impl Plan {
    pub fn lines(&self, facts: &Facts) -> Vec<String> {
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
        if let Some((offload, cache)) = limits.offload.zip(footprint.cache) {
            lines.push(format!(
                "experts: {} in {}; VRAM holds {} of each layer's {}, and {} during the largest chunk",
                mib(cache.host_bytes),
                if offload.pins { "pinned RAM" } else { "the mapped file" },
                cache.slots,
                cache.experts,
                cache.prompt_slots
            ));
        }
        if facts.ngram_table_bytes > 0 {
            lines.push(format!(
                "memory: the n-gram table of {} stays in its file",
                mib(facts.ngram_table_bytes as usize)
            ));
        }
        lines.extend(self.notes.iter().map(|note| format!("note: {note}")));
        lines
    }
}
