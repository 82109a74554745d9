//! A card with an expert cache, held against the same card with resident experts and against the reference.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use crate::Result;
use crate::backend::{
    Backend, Chunk, Description, Device, Footprint, Limits, MAX_DECODE_ROWS, Offload, RUN_AHEAD_TIMEOUT, Row, Sampling,
    Traffic,
};
use crate::conformance::{assert_conforms, assert_same_bits, example};
use crate::gpu::plan::cached_ops;
use crate::gpu::{CODE_BYTES, Gpu};
use crate::network::{Buffer, Bytes, Network, Op, Storage};

/// Loads every network with the least pool for its chunks, and this share of its experts' bytes on top.
struct Cached<'a> {
    gpu: &'a Gpu,
    spare: f64,
    /// The share of the experts' bytes that RAM may hold, beside the least.
    housed: f64,
    cpu_share: Option<f32>,
    run_ahead: Option<Duration>,
}

/// For `run_ahead`. A step that runs ahead needs the card to itself: another thread's call could wait for it,
/// and hold up the host's.
pub const RUNNING_AHEAD: Option<Duration> = Some(RUN_AHEAD_TIMEOUT);
pub const STOPPING: Option<Duration> = None;

impl Device for Cached<'_> {
    fn description(&self) -> &Description {
        self.gpu.description()
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        self.gpu.footprint(network, &self.limits(network, *limits)?)
    }

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        let limits = self.limits(&network, limits)?;
        self.gpu.load(network, limits)
    }
}

impl Cached<'_> {
    fn limits(&self, network: &Network, limits: Limits) -> Result<Limits> {
        let Cached { cpu_share, run_ahead, .. } = *self;
        let offload = Offload {
            pool_bytes: 0,
            host_bytes: 0,
            streaming_tokens: 32,
            cpu_share,
            prompt_cpu_share: cpu_share,
            threads: Some(2),
            pool_tasks: Some(3),
            guesses: true,
            run_ahead,
        };
        let sizes = self.gpu.footprint(network, &Limits { offload: Some(offload), ..limits })?.cache.unwrap();
        let pool_bytes = sizes.least_pool_bytes + (self.spare * sizes.expert_bytes as f64) as usize;
        let host_bytes = sizes.least_host_bytes + (self.housed * sizes.expert_bytes as f64) as usize;
        Ok(Limits { offload: Some(Offload { pool_bytes, host_bytes, ..offload }), ..limits })
    }
}

/// Has a share for the CPU, which its steps are told to do without.
struct AllOnCard<'a>(Cached<'a>);

impl Device for AllOnCard<'_> {
    fn description(&self) -> &Description {
        self.0.description()
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        self.0.footprint(network, limits)
    }

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        let mut backend = self.0.load(network, limits)?;
        backend.keep_all_on_card(true);
        Ok(backend)
    }
}

/// `prefixes` name cases, separated by commas.
pub fn assert_the_cache_changes_no_bit(gpu: &Gpu, prefixes: &str, run_ahead: Option<Duration>) {
    let cached = [(0.0, 1.0), (0.3, 1.0), (0.3, 0.0), (0.3, 0.5), (0.4, 0.8), (1.0, 1.0)]
        .map(|(spare, housed)| Cached { gpu, spare, housed, cpu_share: Some(0.0), run_ahead });
    let overruled = [None, Some(1.0)].map(|cpu_share| AllOnCard(Cached { cpu_share, ..cached[0] }));
    let others = cached.iter().map(|cached| cached as &dyn Device);
    let others: Vec<_> = others.chain(overruled.iter().map(|overruled| overruled as &dyn Device)).collect();
    prefixes.split(',').for_each(|prefix| assert_same_bits(gpu, &others, prefix));
}

/// Each load may pin one byte less than it wants, so its last layer is refused.
struct OneByteShort<'a> {
    cached: Cached<'a>,
    pinnable: &'a AtomicUsize,
}

impl Device for OneByteShort<'_> {
    fn description(&self) -> &Description {
        self.cached.description()
    }

    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint> {
        self.cached.footprint(network, limits)
    }

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>> {
        self.pinnable.store(usize::MAX, Ordering::Relaxed);
        self.cached.load(network.clone(), limits)?;
        let wanted = usize::MAX - self.pinnable.load(Ordering::Relaxed);
        self.pinnable.store(wanted - 1, Ordering::Relaxed);
        let experts = self.footprint(&network, &limits)?.cache.unwrap().expert_bytes;
        let backend = self.cached.load(network, limits)?;
        // Some layers are pinned and some are not. Nothing that comes later may need to pin.
        assert!((1..experts - 1).contains(&self.pinnable.swap(0, Ordering::Relaxed)));
        Ok(backend)
    }
}

/// `pinnable` is what the system will still pin for `scarce`.
pub fn assert_a_refused_pin_changes_no_bit(gpu: &Gpu, scarce: &Gpu, pinnable: &AtomicUsize) {
    let cached = Cached { gpu: scarce, spare: 0.3, housed: 1.0, cpu_share: Some(0.0), run_ahead: RUNNING_AHEAD };
    assert_same_bits(gpu, &[&OneByteShort { cached, pinnable }], "experts/layers/Q8_0");
}

pub fn assert_the_cpu_can_take_misses(gpu: &Gpu, prefixes: &str, run_ahead: Option<Duration>) {
    for (cpu_share, housed) in [(Some(1.0), 0.6), (Some(0.5), 1.0), (None, 1.0), (None, 0.0)] {
        prefixes
            .split(',')
            .for_each(|prefix| assert_conforms(&Cached { gpu, spare: 0.0, housed, cpu_share, run_ahead }, prefix));
    }
}

/// Each layer's input, with its width.
fn inputs_of(network: &Network) -> Vec<(Buffer, usize)> {
    cached_ops(network).map(|(_, op)| (op.input.buffer, op.router.columns)).collect()
}

fn feed(backend: &mut dyn Backend, inputs: &[(Buffer, usize)], rows: usize, value: f32) {
    inputs.iter().for_each(|&(buffer, width)| backend.write(buffer, &vec![value; rows * width]).unwrap());
}

/// The same token again and again, after a chunk that borrowed every slot and chose other experts.
pub fn assert_misses_are_counted_and_become_hits(gpu: &Gpu, run_ahead: Option<Duration>) {
    let (network, limits) = example("experts/layers/Q8_0");
    let inputs = inputs_of(&network);
    let uses = cached_ops(&network).map(|(_, op)| op.chosen as u64).sum::<u64>();
    let cached = Cached { gpu, spare: 0.0, housed: 1.0, cpu_share: Some(0.5), run_ahead };
    let expert_bytes = cached.footprint(&network, &limits).unwrap().cache.unwrap().expert_bytes;
    let limits = cached.limits(&network, limits).unwrap();
    for guesses in [false, true] {
        let offload = limits.offload.map(|offload| Offload { guesses, ..offload });
        let mut backend = gpu.load(network.clone(), Limits { offload, ..limits }).unwrap();
        feed(&mut *backend, &inputs, limits.chunk, -0.5);
        backend.prompt(&Chunk::new(0, &vec![0; limits.chunk])).unwrap();
        // Equal tokens choose the same three experts, of which the CPU takes two unless they were sent before the router.
        let Traffic { prompt_bytes, prompt_cpu_experts, .. } = backend.traffic().unwrap();
        assert!((1..=expert_bytes as u64).contains(&prompt_bytes) && prompt_cpu_experts <= 2 * inputs.len() as u64);
        // So many that all can be prefetched even if every transfer is late.
        let mut steps = (0..100).map(|_| {
            let before = backend.traffic().unwrap();
            feed(&mut *backend, &inputs, 1, 0.5);
            backend.decode(&[Row { sequence: 0, position: 0, token: 0 }], &[Sampling::GREEDY]).unwrap();
            backend.traffic().unwrap() - before
        });
        // At first, each layer but the first gets its best guess.
        let (first, guessed) = (steps.next().unwrap(), if guesses { inputs.len() as u64 - 1 } else { 0 });
        assert_eq!((first.hits, first.misses()), (guessed, uses - guessed));
        assert!(first.link_misses > 0 && first.cpu_misses > 0 && first.decode_bytes > 0, "{first:?}");
        assert!(steps.any(|step| (step.hits, step.misses(), step.decode_bytes) == (uses, 0, 0)));
    }
}

pub fn assert_a_repeated_step_only_hits(gpu: &Gpu) {
    let (network, limits) = example("experts/layers/Q8_0");
    let inputs = inputs_of(&network);
    let cached = Cached { gpu, spare: 0.0, housed: 1.0, cpu_share: Some(0.0), run_ahead: RUNNING_AHEAD };
    let mut backend = cached.load(network, Limits { chunk: 20, ..limits }).unwrap();
    let [first, second] = [(); 2].map(|()| {
        feed(&mut *backend, &inputs, 1, 0.5);
        backend.decode(&[Row { sequence: 0, position: 0, token: 0 }], &[Sampling::GREEDY]).unwrap();
        backend.traffic().unwrap()
    });
    assert!(first.misses() > 0);
    assert_eq!((second.hits - first.hits, second.misses()), (3 * inputs.len() as u64, first.misses()));
}

/// Equal tokens choose three of each layer's 40 experts, and a chunk in the least pool finds none of them in VRAM.
pub fn assert_a_chunk_moves_only_what_the_card_multiplies(gpu: &Gpu) {
    let (network, limits) = example("experts/layers/Q8_0");
    let inputs = inputs_of(&network);
    for (share, on_cpu) in [(0.0, 0), (0.5, 2), (1.0, 3)] {
        let cached = Cached { gpu, spare: 0.0, housed: 1.0, cpu_share: Some(share), run_ahead: STOPPING };
        let limits = Limits { chunk: 20, ..limits };
        let one_of_each = cached.footprint(&network, &limits).unwrap().cache.unwrap().expert_bytes as u64 / 40;
        let limits = cached.limits(&network, limits).unwrap();
        let offload = limits.offload.map(|offload| Offload { guesses: false, pool_bytes: 0, ..offload });
        let sizes = gpu.footprint(&network, &Limits { offload, ..limits }).unwrap().cache.unwrap();
        let offload = offload.map(|offload| Offload { pool_bytes: sizes.least_pool_bytes, ..offload });
        let mut backend = gpu.load(network.clone(), Limits { offload, ..limits }).unwrap();
        feed(&mut *backend, &inputs, 20, 0.5);
        backend.prompt(&Chunk::new(0, &[0; 20])).unwrap();
        let Traffic { prompt_bytes, prompt_cpu_experts, .. } = backend.traffic().unwrap();
        assert_eq!((prompt_bytes, prompt_cpu_experts), ((3 - on_cpu) * one_of_each, on_cpu * inputs.len() as u64));
    }
    assert_a_refill_brings_the_prompts_experts(gpu);
    assert_a_short_chunk_sends_what_it_guesses_and_no_more(gpu);
}

/// With equal inputs in all layers most guesses are right, and the CPU would take any expert that was not sent ahead.
fn assert_a_short_chunk_sends_what_it_guesses_and_no_more(gpu: &Gpu) {
    let (network, limits) = example("experts/layers/Q8_0");
    let (inputs, limits) = (inputs_of(&network), Limits { chunk: 20, ..limits });
    let cached = Cached { gpu, spare: 0.0, housed: 1.0, cpu_share: Some(1.0), run_ahead: STOPPING };
    let experts = cached.footprint(&network, &limits).unwrap().cache.unwrap().expert_bytes as u64 / 40 * 3;
    let mut backend = cached.load(network, limits).unwrap();
    feed(&mut *backend, &inputs, 20, 0.5);
    backend.prompt(&Chunk::new(0, &[0; 20])).unwrap();
    let Traffic { prompt_bytes, prompt_cpu_experts, .. } = backend.traffic().unwrap();
    assert!(
        prompt_cpu_experts < 3 * inputs.len() as u64 && (1..experts).contains(&prompt_bytes),
        "{prompt_cpu_experts}, {prompt_bytes}"
    );
}

/// A chunk that borrowed every slot leaves its experts to the reply, which gives the bits that it gives without them.
fn assert_a_refill_brings_the_prompts_experts(gpu: &Gpu) {
    let (network, limits) = example("experts/layers/Q8_0");
    let (inputs, output) = (inputs_of(&network), cached_ops(&network).next().unwrap().1.output.buffer());
    let cached = Cached { gpu, spare: 0.0, housed: 1.0, cpu_share: Some(0.0), run_ahead: STOPPING };
    let [(cold, cold_results), (warm, warm_results)] = [false, true].map(|refills| {
        let mut backend = cached.load(network.clone(), limits).unwrap();
        feed(&mut *backend, &inputs, limits.chunk, 0.5);
        backend.prompt(&Chunk::new(0, &vec![0; limits.chunk])).unwrap();
        if refills {
            backend.refill_experts().unwrap();
        }
        feed(&mut *backend, &inputs, 1, 0.5);
        backend.decode(&[Row { sequence: 0, position: 0, token: 0 }], &[Sampling::GREEDY]).unwrap();
        (backend.traffic().unwrap(), backend.read(output, 0..1).unwrap())
    });
    assert!(warm.hits > cold.hits && warm.prompt_bytes > cold.prompt_bytes, "{warm:?} against {cold:?}");
    assert_eq!(warm_results, cold_results);
}

/// A chunk, and then decode steps over three subjects that take turns. Gives each step's results.
fn converse(backend: &mut dyn Backend, network: &Network, chunk: usize) -> Result<Vec<Vec<f32>>> {
    let inputs = Vec::from_iter(network.body.iter().flat_map(Op::reads).map(|buffer| (buffer, network.width(buffer))));
    let outputs = Vec::from_iter(cached_ops(network).map(|(_, op)| op.output.buffer()));
    let feed = |backend: &mut dyn Backend, rows: usize, seed: usize| {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let mut values = |width| Vec::from_iter((0..rows * width).map(|_| random.f32() - 0.5));
        inputs.iter().try_for_each(|&(buffer, width)| backend.write(buffer, &values(width)))
    };
    feed(backend, chunk, 1000)?;
    backend.prompt(&Chunk::new(0, &vec![0; chunk]))?;
    let step = |step: usize| {
        feed(backend, 1, step / 12 * 3 + step % 3)?;
        backend.decode(&[Row { sequence: 0, position: 0, token: 0 }], &[Sampling::GREEDY])?;
        Ok(outputs.iter().map(|&output| backend.read(output, 0..1)).collect::<Result<Vec<_>>>()?.concat())
    };
    (0..36).map(step).collect()
}

/// RAM lacks room for some experts, which the slots hold in its place. With less still, some are read from their file.
pub fn assert_little_ram_reads_only_what_has_no_place(gpu: &Gpu, run_ahead: Option<Duration>) {
    let (network, limits) = example("experts/layers/Q8_0");
    let limits = Limits { chunk: 20, ..limits };
    let expected = converse(&mut *gpu.load(network.clone(), limits).unwrap(), &network, 20).unwrap();
    for (spare, housed, reads) in [(0.4, 0.8, false), (0.0, 0.3, true)] {
        let cached = Cached { gpu, spare, housed, cpu_share: Some(0.0), run_ahead };
        let sizes = cached.footprint(&network, &limits).unwrap().cache.unwrap();
        assert!(sizes.anchors > 0 && (sizes.on_disk() > 0) == reads, "{sizes:?}");
        let mut backend = cached.load(network.clone(), limits).unwrap();
        assert!(converse(&mut *backend, &network, 20).unwrap() == expected, "other bits with {sizes:?}");
        assert_eq!(backend.traffic().unwrap().disk_bytes > 0, reads);
    }
}

struct FailingFile {
    bytes: Bytes,
    fails: Arc<AtomicBool>,
}

impl Storage for FailingFile {
    fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// A read that fails leaves half of its bytes.
    fn read(&self, start: usize, to: &mut [u8]) -> io::Result<()> {
        let (fails, length) = (self.fails.load(Ordering::Relaxed), to.len());
        self.bytes.slice(start..start + if fails { length / 2 } else { length }).read(to)?;
        if fails { Err(io::Error::other("model.gguf: bad sector")) } else { Ok(()) }
    }
}

/// At load, in a chunk and in a decode step. Nothing runs after it, even if the disk recovers.
pub fn assert_a_failed_read_is_an_error(gpu: &Gpu, run_ahead: Option<Duration>) {
    let ((mut network, limits), fails) = (example("experts/layers/Q8_0"), Arc::new(AtomicBool::new(true)));
    for op in &mut network.body {
        let Op::Experts(op) = op else { continue };
        let file = FailingFile { bytes: op.routed.down.bytes.clone(), fails: fails.clone() };
        op.routed.down.bytes = Bytes::new(Arc::new(file));
    }
    let (cached, inputs) =
        (Cached { gpu, spare: 0.0, housed: 0.1, cpu_share: Some(0.0), run_ahead }, inputs_of(&network));
    let names_the_file =
        |error: crate::Error| assert!(error.to_string().ends_with("model.gguf: bad sector"), "{error}");
    names_the_file(cached.load(network.clone(), limits).err().unwrap());
    for in_decode in [false, true] {
        fails.store(false, Ordering::Relaxed);
        let mut backend = cached.load(network.clone(), limits).unwrap();
        feed(&mut *backend, &inputs, limits.chunk, 0.5);
        if in_decode {
            backend.prompt(&Chunk::new(0, &vec![0; limits.chunk])).unwrap();
            feed(&mut *backend, &inputs, 1, -0.5);
        }
        fails.store(true, Ordering::Relaxed);
        names_the_file(match in_decode {
            true => backend.decode(&[Row { sequence: 0, position: 0, token: 0 }], &[Sampling::GREEDY]).unwrap_err(),
            false => converse(&mut *backend, &network, limits.chunk).unwrap_err(),
        });
        fails.store(false, Ordering::Relaxed);
        assert!(converse(&mut *backend, &network, 20).is_err());
    }
}

/// The error of a decode step with the fault that `spoil` turns on. Nothing runs after it, or hangs.
pub fn error_of_a_spoiled_step(gpu: &Gpu, timeout: Duration, spoil: impl Fn(bool)) -> String {
    let (network, limits) = example("experts/layers/Q8_0");
    let inputs = inputs_of(&network);
    let cached = Cached { gpu, spare: 0.0, housed: 1.0, cpu_share: Some(1.0), run_ahead: Some(timeout) };
    let mut backend = cached.load(network, limits).unwrap();
    let step = |backend: &mut dyn Backend, position: usize| {
        feed(backend, &inputs, 1, 0.5);
        backend
            .decode(&[Row { sequence: 0, position, token: 0 }], &[Sampling::GREEDY])
            .map_err(|error| error.to_string())
    };
    // This borrows every slot, so that the step has experts to promote.
    let tokens = vec![0; limits.chunk];
    let chunk = Chunk::new(0, &tokens);
    feed(&mut *backend, &inputs, limits.chunk, 0.5);
    backend.prompt(&chunk).unwrap();
    spoil(true);
    let error = step(&mut *backend, 0).unwrap_err();
    spoil(false);
    assert!(step(&mut *backend, 1).unwrap_err().contains("lost each other"));
    assert!(backend.prompt(&chunk).unwrap_err().to_string().contains("lost each other"));
    error
}

/// A deep model has a graph for each layer and count of rows. Nothing else may use the card meanwhile.
pub fn assert_the_driver_stays_within_its_estimate(gpu: &Gpu) {
    let (mut network, limits) = example("model/flash_next/Q8_0/turn");
    // The last attention block and the experts, each after its hyper-connection.
    let layer = network.body[network.body.len() - 6..].to_vec();
    (1..48).for_each(|_| network.body.extend(layer.iter().cloned()));
    let cached = Cached { gpu, spare: 0.3, housed: 1.0, cpu_share: Some(0.5), run_ahead: STOPPING };
    let (planned, free) = (cached.footprint(&network, &limits).unwrap().total(), gpu.driver.free_bytes().unwrap());
    let mut backend = cached.load(network, limits).unwrap();
    backend.map_pages(0, &[0]).unwrap();
    for count in 1..=MAX_DECODE_ROWS {
        let rows: Vec<_> = (0..count).map(|position| Row { sequence: 0, position, token: 0 }).collect();
        backend.decode(&rows, &vec![Sampling::GREEDY; count]).unwrap();
    }
    let unplanned = (free - gpu.driver.free_bytes().unwrap()).saturating_sub(planned);
    println!("kernels and graphs take {} MiB", unplanned >> 20);
    assert!(unplanned <= CODE_BYTES);
}
