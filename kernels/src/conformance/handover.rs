//! Work that moves between back ends, as slices of a network or as saved state, must give the bits of one back end.

use super::builder::VOCABULARY;
use super::{assert_same_bits, example};
use crate::Result;
use crate::backend::{Backend, Chunk, Description, Device, Footprint, Limits, Part, Pipeline, Row, Sampling, Saved};
use crate::network::{Buffer, Network};

const CASES: [&str; 2] = ["model/granite/Q8_0/turn", "model/flash_next/Q8_0/drafts"];

/// A chunk, and then decode steps. It ends within an indexer's block.
const STEPS: [(usize, usize); 4] = [(0, 13), (13, 1), (14, 3), (17, 1)];

/// Back ends that each hold a slice of one network, in order.
struct Slices(Vec<(Network, Box<dyn Backend>)>);

impl Slices {
    fn new(device: &dyn Device, slices: Vec<Network>, limits: Limits, page: u32) -> Slices {
        let load = |slice: Network| {
            let mut backend = device.load(slice.clone(), limits).unwrap();
            backend.map_pages(0, &[page]).unwrap();
            (slice, backend)
        };
        Slices(slices.into_iter().map(load).collect())
    }

    /// The bits of the logits that these tokens of sequence 0 give: a chunk's last row, or all of a decode step's.
    fn step(&mut self, (start, count): (usize, usize)) -> Vec<u32> {
        let tokens: Vec<u32> = (start..start + count).map(|position| (7 * position % VOCABULARY) as u32).collect();
        let (chunk, mut handed) = (Chunk::new(start, &tokens), Vec::new());
        let rows: Vec<Row> = chunk.rows();
        for (slice, backend) in &mut self.0 {
            let from_host = |&buffer: &Buffer| !slice.ops().any(|op| op.writes().contains(&buffer));
            for buffer in slice.body.iter().flat_map(|op| op.reads()).filter(from_host) {
                let values = (0..count * slice.width(buffer)).map(|index| ((start + index) as f32).sin());
                backend.write(buffer, &values.collect::<Vec<_>>()).unwrap();
            }
            if !handed.is_empty() {
                backend.write(slice.residual, &handed).unwrap();
            }
            let sampled = usize::from(slice.has_head()) * if start == 0 { 1 } else { count };
            let samplings = vec![Sampling::GREEDY; sampled];
            if start > 0 {
                backend.decode(&rows, &samplings).unwrap();
            } else {
                backend.prompt(&chunk).unwrap();
                assert_eq!(backend.head(count - 1, &[Sampling::GREEDY]).is_ok(), slice.has_head());
            }
            let (buffer, rows) = if slice.has_head() { (slice.logits, sampled) } else { (slice.residual, count) };
            handed = backend.read(buffer, 0..rows).unwrap();
        }
        assert!(handed.iter().all(|logit| logit.is_finite()));
        handed.into_iter().map(f32::to_bits).collect()
    }
}

pub fn assert_slices_give_the_same_bits(device: &dyn Device) {
    for (network, limits) in CASES.map(example) {
        let (cuts, end) = (network.cuts(), network.body.len());
        assert!(cuts.len() >= 2, "the body can be cut only at {cuts:?}");
        let inside = (1..end).find(|place| !cuts.contains(place)).unwrap();
        assert!(network.slice(0..inside).is_err() && network.slice(inside..end).is_err());
        let places = [vec![0], cuts, vec![end]].concat();
        let slices = places.windows(2).map(|ends| network.slice(ends[0]..ends[1]).unwrap()).collect();
        let [mut sliced, mut whole] = [slices, vec![network]].map(|slices| Slices::new(device, slices, limits, 0));
        for step in STEPS {
            assert!(sliced.step(step) == whole.step(step), "slices at {places:?} give other bits in step {step:?}");
        }
    }
}

/// The state and the page go to other places of a back end that has never run.
pub fn assert_a_saved_sequence_goes_on(device: &dyn Device) {
    for (network, limits) in CASES.map(example) {
        let last_page = limits.pages as u32 - 1;
        let [mut old, mut new] = [0, last_page].map(|page| Slices::new(device, vec![network.clone()], limits, page));
        STEPS[..2].iter().for_each(|&step| _ = old.step(step));
        let [page, state] = [Part::Page(0), Part::State(0)].map(|part| old.0[0].1.export(part).unwrap());
        let (backend, checkpoint) = (&mut new.0[0].1, limits.state_slots() - 1);
        let cut_short = Saved { bytes: page.bytes[..page.bytes.len() - 4].to_vec(), position: 0 };
        assert!(backend.import(Part::Page(0), &cut_short).unwrap_err().to_string().contains("bytes were saved"));
        assert!(backend.import(Part::Page(last_page + 1), &page).is_err());
        assert!(backend.export(Part::State(checkpoint + 1)).is_err());
        backend.import(Part::Page(last_page), &page).unwrap();
        backend.import(Part::State(checkpoint), &state).unwrap();
        assert!(backend.export(Part::State(checkpoint)).unwrap() == state);
        backend.copy_state(checkpoint, 0).unwrap();
        for &step in &STEPS[2..] {
            assert!(new.step(step) == old.step(step), "the saved sequence gives other bits in step {step:?}");
        }
    }
}

/// A profile runs other builds of a card's kernels.
pub fn assert_a_profile_changes_no_bit(device: &dyn Device) {
    let (network, limits) = example(CASES[1]);
    let [mut plain, mut profiled] = [(); 2].map(|()| Slices::new(device, vec![network.clone()], limits, 0));
    for (step, on) in STEPS.into_iter().zip([true, true, false, true]) {
        profiled.0[0].1.set_profiling(on).unwrap();
        assert!(profiled.step(step) == plain.step(step), "a profile changes bits in step {step:?}");
        assert_eq!(profiled.0[0].1.take_spans().is_empty(), !on);
    }
}

/// Gives each device an equal share of a network's cuts.
pub struct Split<'a>(pub Vec<&'a (dyn Device + Sync)>);

impl Device for Split<'_> {
    fn description(&self) -> &Description {
        self.0[0].description()
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        self.0[0].footprint(network, limits)
    }

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        let places = [vec![0], network.cuts(), vec![network.body.len()]].concat();
        let start = |index: usize| places[index * (places.len() - 1) / self.0.len()];
        let load = |(index, device): (usize, &&(dyn Device + Sync))| {
            let slice = network.slice(start(index)..start(index + 1))?;
            Ok((slice.clone(), device.load(slice, limits)?))
        };
        Ok(Box::new(Pipeline::new(&network, self.0.iter().enumerate().map(load).collect::<Result<_>>()?, &limits)?))
    }
}

/// In whole models' chunks, batches, checkpoints and drafts, and in what is saved.
pub fn assert_a_pipeline_gives_the_same_bits<const N: usize>(whole: &dyn Device, parts: [&(dyn Device + Sync); N]) {
    let split = Split(parts.into());
    ["model/flash_next/Q8_0/", "model/granite/Q8_0/", "model/flash_next/refusals"]
        .iter()
        .for_each(|cases| assert_same_bits(whole, &[&split], cases));
    assert_a_saved_sequence_goes_on(&split);
    assert_a_profile_changes_no_bit(&split);
}
