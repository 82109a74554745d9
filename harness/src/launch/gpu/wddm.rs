//! AMD's cards on Windows, through the counters that its driver model keeps for the Task Manager.

use std::path::Path;

use windows_sys::Wdk::Graphics::Direct3D::{
    D3DKMT_ADAPTER_PERFDATA, D3DKMT_ADAPTERINFO, D3DKMT_ADAPTERREGISTRYINFO, D3DKMT_ENUMADAPTERS2,
    D3DKMT_NODE_PERFDATA, D3DKMT_QUERYADAPTERINFO, D3DKMT_SEGMENTSIZEINFO, D3DKMTEnumAdapters2, D3DKMTQueryAdapterInfo,
    KMTQAITYPE_ADAPTERPERFDATA, KMTQAITYPE_ADAPTERREGISTRYINFO, KMTQAITYPE_GETSEGMENTSIZE, KMTQAITYPE_NODEPERFDATA,
    KMTQUERYADAPTERINFOTYPE,
};

use super::Card;
use crate::record::{Gpu, Sample};

const MOST_ADAPTERS: usize = 64;

/// An adapter's handle, which stays open.
pub struct Radeon(u32);

pub fn radeons() -> Vec<Radeon> {
    // Every AMD display driver installs this library. Wine aborts at the calls below.
    if !std::env::var_os("SystemRoot").is_some_and(|root| Path::new(&root).join("System32/atiadlxx.dll").exists()) {
        return Vec::new();
    }
    let mut adapters = [D3DKMT_ADAPTERINFO::default(); MOST_ADAPTERS];
    let mut list = D3DKMT_ENUMADAPTERS2 { NumAdapters: MOST_ADAPTERS as u32, pAdapters: adapters.as_mut_ptr() };
    // SAFETY: the list has the room that it states.
    let count = if unsafe { D3DKMTEnumAdapters2(&mut list) } == 0 { list.NumAdapters as usize } else { 0 };
    let cards = adapters.iter().take(count).map(|adapter| Radeon(adapter.hAdapter));
    cards.filter(|card| ["AMD", "Radeon"].iter().any(|word| card.describe().name.contains(word))).collect()
}

impl Radeon {
    /// `T` is the plain struct that goes with this `kind` of query. Its zeros ask about the first engine.
    fn ask<T: Default>(&self, kind: KMTQUERYADAPTERINFOTYPE) -> Option<T> {
        let mut answer = T::default();
        let mut query = D3DKMT_QUERYADAPTERINFO {
            hAdapter: self.0,
            Type: kind,
            pPrivateDriverData: (&raw mut answer).cast(),
            PrivateDriverDataSize: size_of::<T>() as u32,
        };
        // SAFETY: the system writes at most the stated size, and any bits are a value of such a struct.
        (unsafe { D3DKMTQueryAdapterInfo(&mut query) } == 0).then_some(answer)
    }
}

impl Card for Radeon {
    fn describe(&self) -> Gpu {
        let name =
            self.ask::<D3DKMT_ADAPTERREGISTRYINFO>(KMTQAITYPE_ADAPTERREGISTRYINFO).map(|facts| facts.AdapterString);
        let sizes = self.ask::<D3DKMT_SEGMENTSIZEINFO>(KMTQAITYPE_GETSEGMENTSIZE);
        Gpu {
            name: String::from_utf16_lossy(&Vec::from_iter(name.into_iter().flatten().take_while(|&unit| unit != 0))),
            vram_mib: sizes.map(|sizes| sizes.DedicatedVideoMemorySize >> 20),
            ..Gpu::default()
        }
    }

    /// A driver reports 0 for what it does not measure.
    fn sample(&self) -> Sample {
        let adapter = self.ask::<D3DKMT_ADAPTER_PERFDATA>(KMTQAITYPE_ADAPTERPERFDATA).unwrap_or_default();
        let engine = self.ask::<D3DKMT_NODE_PERFDATA>(KMTQAITYPE_NODEPERFDATA).unwrap_or_default();
        let megahertz = |hertz: u64| (hertz > 0).then_some((hertz / 1_000_000) as u32);
        Sample {
            gpu_clock_mhz: megahertz(engine.Frequency),
            vram_clock_mhz: megahertz(adapter.MemoryFrequency),
            gpu_temperature_c: (adapter.Temperature > 0).then(|| f64::from(adapter.Temperature) / 10.0),
            ..Sample::default()
        }
    }
}
