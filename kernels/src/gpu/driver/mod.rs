//! The seam to a vendor's driver: memory, streams, modules and graphs of one card.

pub mod cuda;
pub mod deadline;
#[cfg(test)]
pub mod emulator;
#[cfg(feature = "hip")]
pub mod hip;

use std::ffi::c_void;

use crate::Result;

/// A place in device memory. 0 is null.
pub type Address = u64;

/// Of every allocation, and of every region within one.
pub const ALIGNMENT: usize = 256;

/// Handles that live as long as their driver.
#[derive(Clone, Copy, Debug)]
pub struct Module(pub usize);
#[derive(Clone, Copy, Debug)]
pub struct Function(pub usize);
#[derive(Clone, Copy, Debug)]
pub struct Graph(pub usize);

/// What kernels are compiled and sized for.
#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    /// As the compiler spells it, such as `sm_86`.
    pub architecture: String,
    /// The vendor's library with its version, such as `CUDA 13.0`.
    pub runtime: String,
    /// Of an NVIDIA driver: the newest CUDA whose machine code it loads.
    pub cuda_major: Option<i32>,
    /// That launches may use, and that the card has.
    pub sm_count: usize,
    pub whole_sm_count: usize,
    pub unified_memory: bool,
}

/// One of several equal parts of a card's SMs, none of which overlap.
#[derive(Clone, Copy, Debug)]
pub struct SmBudget {
    /// The most in a part.
    pub sms: usize,
    pub part: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: [u32; 3],
    pub threads: u32,
    /// Bytes of dynamic shared memory.
    pub shared: u32,
    /// No SM should get two of the blocks. A launch that starts early would crowd those that are free first.
    pub spread: bool,
}

/// A stream: its work runs in order. All but [`Driver::send`] and [`Driver::write_back`] queue theirs on `Compute`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Compute,
    Copy,
    /// From the card to RAM, which the link can do at the same time.
    Back,
}

impl Stream {
    pub const ALL: [Stream; 3] = [Stream::Compute, Stream::Copy, Stream::Back];
}

/// Dropping a driver frees all that it handed out.
pub trait Driver: Send + Sync {
    fn card(&self) -> &Card;

    fn free_bytes(&self) -> Result<usize>;

    /// With what other programs and our own context hold.
    fn total_bytes(&self) -> Result<usize>;

    /// Aligned to 256 bytes.
    fn allocate(&self, bytes: usize) -> Result<Address>;

    /// Host memory that kernels can reach at the same address. The vendor's other cards copy it as pinned too.
    fn allocate_pinned(&self, bytes: usize) -> Result<Address>;

    fn load_module(&self, code: &[u8]) -> Result<Module>;

    fn function(&self, module: Module, entry: &str) -> Result<Function>;

    /// Queues a copy. Unless `from` is pinned, it may be reused at once.
    ///
    /// # Safety
    /// `to` has room for `from`.
    unsafe fn copy_in(&self, to: Address, from: &[u8]) -> Result<()>;

    /// Queues a copy.
    ///
    /// # Safety
    /// `to` has room for `from`, which is pinned and does not change until the copy has run.
    unsafe fn send(&self, stream: Stream, to: Address, from: &[u8]) -> Result<()>;

    /// Queues a copy on [`Stream::Back`].
    ///
    /// # Safety
    /// `to` is pinned. Until the copy has run, nothing uses it, and nothing writes `from`.
    unsafe fn write_back(&self, to: Address, from: Address, bytes: usize) -> Result<()>;

    /// What `later` is given from now on waits for all that `earlier` has been given so far. The host does not wait.
    fn order(&self, earlier: Stream, later: Stream) -> Result<()>;

    /// Copies outside the stream, from any thread, and returns when the bytes have arrived.
    ///
    /// # Safety
    /// `from` is pinned, both ranges are allocated, and no kernel uses them.
    unsafe fn upload(&self, to: Address, from: Address, bytes: usize) -> Result<()>;

    /// Waits for the stream, and copies.
    ///
    /// # Safety
    /// `from` holds `to.len()` bytes.
    unsafe fn copy_out(&self, to: &mut [u8], from: Address) -> Result<()>;

    /// Either side may be pinned memory.
    ///
    /// # Safety
    /// Both ranges are allocated, and do not overlap.
    unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()>;

    /// Queues a kernel, which may start before the one ahead of it has ended.
    ///
    /// # Safety
    /// `arguments` points to the kernel's one parameter, and all that the kernel touches is allocated.
    unsafe fn launch(&self, function: Function, shape: Shape, arguments: *const c_void) -> Result<()>;

    /// Records the launches that `record` makes, without running them.
    fn capture(&self, record: &mut dyn FnMut() -> Result<()>) -> Result<Graph>;

    fn replay(&self, graph: Graph) -> Result<()>;

    /// Waits for the compute stream.
    fn synchronize(&self) -> Result<()>;

    /// Whether the stream has run dry. Reports a fault as `synchronize` does.
    fn is_idle(&self, stream: Stream) -> Result<bool>;
}
