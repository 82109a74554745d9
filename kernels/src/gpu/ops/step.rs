//! A step of a pass as data: a labelled launch, or a point at which the host acts.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use crate::backend::{Stage, Work};
use crate::gpu::abi::DeviceType;
use crate::gpu::driver::{Address, Shape};
use crate::gpu::jit::{Family, Variant};

#[derive(Clone)]
pub enum Step {
    Launch(Launch),
    /// A launch with a block for each row that the CPU takes of a chunk's layer, which only its routing tells.
    LaunchForCpuRows(Launch),
    Wait(Wait),
}

/// A point at which the host must act before it launches more. The numbers are layers of the expert cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// The next launch reads rows that the host is still to make.
    HostRows,
    /// The launches so far put the routing in the mailbox. In decode, the next reads the experts.
    Routed(usize),
    /// The launches so far put a chunk's rows for the CPU in the mailbox too, and the next reads the experts.
    Given(usize),
    /// No later launch of this chunk reads the layer's experts.
    Multiplied(usize),
}

impl Step {
    pub fn launch(&self) -> Option<&Launch> {
        match self {
            Step::Launch(launch) | Step::LaunchForCpuRows(launch) => Some(launch),
            Step::Wait(_) => None,
        }
    }
}

/// What a profile says of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    pub stage: Stage,
    /// The operation's place among `Network::ops`.
    pub op: usize,
    pub work: Work,
    /// A decode step's launches hold no position. So their work for each key, up to `most_keys`, is kept apart.
    pub per_key: Work,
    pub most_keys: usize,
}

impl Label {
    pub fn new(stage: Stage, op: usize, work: Work) -> Label {
        Label { stage, op, work, per_key: Work::default(), most_keys: 0 }
    }

    /// For rows that have `keys` before them.
    pub fn work_at(&self, keys: usize) -> Work {
        self.work + self.per_key * keys.min(self.most_keys) as f64
    }
}

/// The size of a launch.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    /// Bytes of dynamic shared memory.
    pub shared: usize,
    pub spread: bool,
    /// A block may take more shared memory than other cards of the tier have.
    pub whole_sm: bool,
}

impl Grid {
    pub fn new<const N: usize>(blocks: [usize; N], threads: usize) -> Grid {
        let blocks = std::array::from_fn(|axis| blocks.get(axis).copied().unwrap_or(1));
        Grid { blocks, threads, shared: 0, spread: false, whole_sm: false }
    }

    pub fn shared(self, shared: usize) -> Grid {
        Grid { shared, ..self }
    }

    pub fn whole_sm(self, shared: usize) -> Grid {
        Grid { shared, whole_sm: true, ..self }
    }

    /// See [`Shape::spread`]. Two such launches in a row do not overlap, so it is for the long ones.
    pub fn spread(self, spread: bool) -> Grid {
        Grid { spread, ..self }
    }
}

/// A family and the name of one of its kernels.
pub type Kernel = (&'static Family, &'static str);

/// Values for a family's constants.
pub type Constants<'a> = &'a [(&'static str, usize)];

#[derive(Clone)]
pub struct Launch {
    pub variant: Variant,
    /// Among the family's entries.
    pub entry: usize,
    pub shape: Shape,
    pub label: Label,
    /// The bytes of the argument struct, padding included, and a last word for a timed kernel's stamps.
    arguments: Box<[MaybeUninit<Address>]>,
}

impl Launch {
    /// The pointers in `arguments` must be to regions of the sizes that it states, whenever the launch runs.
    pub(super) fn new<A: DeviceType>(
        kernel: Kernel,
        constants: Constants,
        grid: Grid,
        arguments: &A,
        label: Label,
    ) -> Launch {
        let (family, name) = kernel;
        let entry = family.entries.iter().position(|known| known.name == name).expect("the family lists this kernel");
        assert!(std::any::type_name::<A>().ends_with(family.entries[entry].arguments), "{name} takes other arguments");
        let mut words = Box::new_uninit_slice(size_of::<A>().div_ceil(size_of::<Address>()) + 1);
        // SAFETY: the words have room for the struct.
        unsafe { words.as_mut_ptr().cast::<A>().write_unaligned(*arguments) };
        let Grid { blocks, threads, shared, spread, .. } = grid;
        let shape =
            Shape { grid: blocks.map(|count| count as u32), threads: threads as u32, shared: shared as u32, spread };
        Launch { variant: Variant { family, constants: constants.to_vec() }, entry, shape, label, arguments: words }
    }

    pub fn kernel_name(&self) -> &'static str {
        self.variant.family.entries[self.entry].name
    }

    /// The kernel's one parameter.
    pub fn arguments(&self) -> *const c_void {
        self.arguments.as_ptr().cast()
    }

    /// Where the timed build of the kernel leaves its start and its end.
    pub fn set_stamps(&mut self, stamps: Address) {
        self.arguments.last_mut().expect("there is a word for them").write(stamps);
    }
}
