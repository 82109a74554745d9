//! The driver seam on CUDA. The library is loaded at run time, so building needs no toolkit.

use std::ffi::{CString, c_void};
use std::ptr::{self, null_mut};
use std::sync::Mutex;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute, CUresult};

use super::{Address, Card, Driver, Function, Graph, Module, Shape, SmBudget, Stream};
use crate::{Error, Result};

fn describe(call: &str, DriverError(code): DriverError) -> Error {
    Error::Device(format!("CUDA's {call} failed with {code:?}"))
}

/// Calls the driver and names the call in its error. Must stand in an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        sys::$function($($argument),*).result().map_err(|error| describe(stringify!($function), error))
    };
}

#[cfg(target_os = "linux")]
const HUGE_PAGE: usize = 2 << 20;

/// So many may see the same free pages at once.
#[cfg(target_os = "linux")]
const THREADS_THAT_PIN: usize = 12;

/// As `cuDriverGetVersion` counts.
const GREEN_CONTEXTS_SINCE: i32 = 12_040;

/// A green context with as many SMs as `budget` allows, and their count. Each part is cut from what those before it
/// leave: two cuts of the whole card into different counts of parts would overlap.
///
/// # Safety
/// The driver is initialised, and has green contexts.
unsafe fn hold_sms(
    device: sys::CUdevice,
    SmBudget { sms: budget, part }: SmBudget,
) -> Result<(sys::CUgreenCtx, usize)> {
    const SMS: sys::CUdevResourceType = sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
    // SAFETY: a resource is plain data, whose union holds SMs since those are asked for. Each out-pointer is to a local.
    unsafe {
        let count_of = |sms: &sys::CUdevResource| sms.__bindgen_anon_1.sm.smCount as usize;
        let context_of = |mut sms: sys::CUdevResource| -> Result<_> {
            let (mut description, mut context) = (null_mut(), null_mut());
            call!(cuDevResourceGenerateDesc(&mut description, &mut sms, 1))?;
            let flags = sys::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as u32;
            call!(cuGreenCtxCreate(&mut context, description, device, flags)).map(|()| context)
        };
        // The driver rounds a count up to its own step. More than it can cut off is an error, or no part at all.
        let cut = |from: &sys::CUdevResource, least: usize| {
            let (mut own, mut rest, mut made) = (std::mem::zeroed(), std::mem::zeroed(), 1);
            let status = sys::cuDevSmResourceSplitByCount(&mut own, &mut made, from, &mut rest, 0, least as u32);
            (status.result().is_ok() && made == 1).then_some((own, rest))
        };
        let mut free = std::mem::zeroed();
        call!(cuDeviceGetDevResource(device, &mut free, SMS))?;
        let largest = (1..=budget).rev().filter_map(|least| cut(&free, least)).find(|(own, _)| count_of(own) <= budget);
        let (mut own, mut rest) = largest.ok_or_else(|| {
            Error::Device(match cut(&free, 1).map(|(own, _)| count_of(&own)) {
                None => "the driver cannot divide this card's SMs, as --sm-budget needs".into(),
                Some(count) => format!("--sm-budget {budget} is too small: this card's smallest part has {count} SMs"),
            })
        })?;
        let count = count_of(&own);
        for made in 1..=part {
            let too_few = || format!("the card has SMs for only {made} parts of {count}; try a smaller --sm-budget");
            if count_of(&rest) < count {
                return Err(Error::Device(too_few()));
            }
            // What a cut leaves can be cut again only as a context's own.
            let holder = context_of(rest)?;
            call!(cuGreenCtxGetDevResource(holder, &mut free, SMS))?;
            let next = cut(&free, count).filter(|(own, _)| count_of(own) == count);
            call!(cuGreenCtxDestroy(holder))?;
            (own, rest) = next.ok_or_else(|| Error::Device(too_few()))?;
        }
        Ok((context_of(own)?, count))
    }
}

#[cfg(target_os = "linux")]
fn free_huge_page_bytes() -> usize {
    huge_page_bytes_in(&std::fs::read_to_string("/proc/buddyinfo").unwrap_or_default())
}

/// After four words that name a zone, a line counts its free blocks of 4 KiB, of 8 KiB, and so on.
#[cfg(target_os = "linux")]
fn huge_page_bytes_in(buddyinfo: &str) -> usize {
    let blocks = buddyinfo.lines().flat_map(|zone| zone.split_whitespace().skip(4).zip((12..).map(|bits| 1 << bits)));
    blocks.filter(|&(_, bytes)| bytes >= HUGE_PAGE).map(|(count, bytes)| count.parse().unwrap_or(0) * bytes).sum()
}

enum Owned {
    Memory(Address),
    Pinned(usize),
    #[cfg(target_os = "linux")]
    Registered(memmap2::MmapMut),
    Module(usize),
    Graph(usize),
}

pub struct Cuda {
    card: Card,
    device: sys::CUdevice,
    context: sys::CUcontext,
    /// With a budget of SMs, what `context` stands for. Else null.
    green_context: sys::CUgreenCtx,
    /// By [`Stream`].
    streams: [sys::CUstream; 3],
    /// A wait is for the record before it, so one event serves every wait.
    event: sys::CUevent,
    overlaps_launches: bool,
    /// The most shared memory that a block can have: all but 1 KiB of an SM's.
    shared_limit: i32,
    owned: Mutex<Vec<Owned>>,
}

// SAFETY: CUDA's handles may be used from any thread on which the context is current, and every method makes it so.
unsafe impl Send for Cuda {}
// SAFETY: as above; the driver serialises calls itself.
unsafe impl Sync for Cuda {}

impl Cuda {
    /// Starts the driver, and counts its cards.
    pub fn count() -> Result<usize> {
        // SAFETY: loading the vendor's library runs its initialisers, as linking to it would.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::NoDevice("no NVIDIA driver is installed".into()));
        }
        match result::init() {
            Ok(()) => {}
            Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY)) => {
                return Err(Error::NoDevice("the NVIDIA driver finds no card".into()));
            }
            Err(error) => return Err(describe("cuInit", error)),
        }
        result::device::get_count().map(|count| count as usize).map_err(|error| describe("cuDeviceGetCount", error))
    }

    /// A card's PCI domain, bus and device. This takes none of its memory.
    pub fn bus_address(index: usize) -> Option<[u32; 3]> {
        use Attribute::*;
        let device = Cuda::count().ok().and_then(|_| result::device::get(index as i32).ok())?;
        let parts =
            [CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID];
        // SAFETY: the driver has just named the device.
        let [domain, bus, slot] = parts.map(|part| unsafe { result::device::get_attribute(device, part) }.ok());
        Some([domain?, bus?, slot?].map(|number| number as u32))
    }

    pub fn open(index: usize, sm_budget: Option<SmBudget>) -> Result<Cuda> {
        let count = Cuda::count()?;
        if index >= count {
            return Err(Error::Device(format!("there is no CUDA card {index}: the driver counts {count}, from 0")));
        }
        let (mut version, mut device, mut context) = (0, 0, null_mut());
        // SAFETY: the driver is initialised, and each out-pointer is to a local of the right type.
        unsafe {
            call!(cuDriverGetVersion(&mut version))?;
            call!(cuDeviceGet(&mut device, index as i32))?;
            let attribute = |which| {
                let mut value = 0;
                call!(cuDeviceGetAttribute(&mut value, which, device)).map(|()| value)
            };
            let capability = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let sm_count = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
            let mut card = Card {
                name: result::device::get_name(device).map_err(|error| describe("cuDeviceGetName", error))?,
                architecture: format!("sm_{capability}"),
                runtime: format!("CUDA {}.{}", version / 1000, version % 1000 / 10),
                cuda_major: Some(version / 1000),
                sm_count,
                whole_sm_count: sm_count,
                unified_memory: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            };
            // Pascal has nothing to opt in to.
            let shared_limit = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                .max(attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)?);
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(cuCtxSetCurrent(context))?;
            let mut green_context = null_mut();
            if let Some(budget) = sm_budget.filter(|budget| budget.sms < sm_count) {
                if version < GREEN_CONTEXTS_SINCE {
                    let has = &card.runtime;
                    return Err(Error::Device(format!(
                        "--sm-budget needs a driver for CUDA 12.4, and this one is for {has}"
                    )));
                }
                (green_context, card.sm_count) = hold_sms(device, budget)?;
                call!(cuCtxFromGreenCtx(&mut context, green_context))?;
                call!(cuCtxSetCurrent(context))?;
            }
            let (mut streams, mut event) = ([null_mut(); 3], null_mut());
            for stream in &mut streams {
                call!(cuStreamCreate(stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            }
            call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            Ok(Cuda {
                card,
                device,
                context,
                green_context,
                streams,
                event,
                overlaps_launches: capability >= 90,
                shared_limit,
                owned: Mutex::default(),
            })
        }
    }

    fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }

    fn stream_of(&self, stream: Stream) -> sys::CUstream {
        self.streams[stream as usize]
    }

    fn compute(&self) -> sys::CUstream {
        self.stream_of(Stream::Compute)
    }

    /// The driver's own allocations have small pages, which take twice as long to pin.
    #[cfg(target_os = "linux")]
    fn pin_huge_pages(&self, bytes: usize) -> Option<Address> {
        let (mut map, mut address) = (memmap2::MmapMut::map_anon(bytes.next_multiple_of(HUGE_PAGE)).ok()?, 0);
        // Asking for huge pages that are not free makes the system compact its RAM, which can take minutes.
        if free_huge_page_bytes() >= THREADS_THAT_PIN * bytes {
            map.advise(memmap2::Advice::HugePage).ok()?;
        }
        // Here threads fault pages in side by side; in the driver they would take turns.
        map.advise(memmap2::Advice::PopulateWrite).ok()?;
        let pointer = map.as_mut_ptr().cast();
        // SAFETY: the context is current, and the mapping is kept until it has been unregistered.
        unsafe {
            call!(cuMemHostRegister_v2(
                pointer,
                map.len(),
                sys::CU_MEMHOSTREGISTER_DEVICEMAP | sys::CU_MEMHOSTREGISTER_PORTABLE
            ))
            .ok()?;
            if call!(cuMemHostGetDevicePointer_v2(&mut address, pointer, 0)).is_err() || address != pointer as Address {
                let _ = sys::cuMemHostUnregister(pointer);
                return None;
            }
        }
        self.own(Owned::Registered(map));
        Some(address)
    }

    fn own(&self, resource: Owned) {
        self.owned.lock().expect("no holder of this lock panics").push(resource);
    }
}

impl Driver for Cuda {
    fn card(&self) -> &Card {
        &self.card
    }

    fn free_bytes(&self) -> Result<usize> {
        self.bind()?;
        result::mem_get_info().map(|(free, _)| free).map_err(|error| describe("cuMemGetInfo", error))
    }

    fn total_bytes(&self) -> Result<usize> {
        self.bind()?;
        result::mem_get_info().map(|(_, total)| total).map_err(|error| describe("cuMemGetInfo", error))
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let (free, mut address) = (self.free_bytes()?, 0);
        // SAFETY: the context is current, and the out-pointer is to a local.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes) }.result() {
            Ok(()) => self.own(Owned::Memory(address)),
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                return Err(Error::OutOfMemory { what: "the model".into(), memory: "VRAM", needed: bytes, free });
            }
            Err(error) => return Err(describe("cuMemAlloc", error)),
        }
        Ok(address)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Address> {
        self.bind()?;
        #[cfg(target_os = "linux")]
        if bytes >= 32 * HUGE_PAGE
            && let Some(address) = self.pin_huge_pages(bytes)
        {
            return Ok(address);
        }
        let mut pointer = null_mut();
        // SAFETY: the context is current, and the out-pointer is to a local.
        unsafe {
            call!(cuMemHostAlloc(&mut pointer, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP | sys::CU_MEMHOSTALLOC_PORTABLE))?
        };
        self.own(Owned::Pinned(pointer as usize));
        Ok(pointer as Address)
    }

    fn load_module(&self, code: &[u8]) -> Result<Module> {
        self.bind()?;
        let mut module = null_mut();
        // SAFETY: `code` is a whole image from the compiler; the cache has checked its digest.
        unsafe { call!(cuModuleLoadData(&mut module, code.as_ptr().cast()))? };
        self.own(Owned::Module(module as usize));
        Ok(Module(module as usize))
    }

    fn function(&self, module: Module, entry: &str) -> Result<Function> {
        use CUfunction_attribute::*;
        self.bind()?;
        let name = CString::new(entry).expect("an entry's name has no NUL");
        let (mut function, mut fixed) = (null_mut(), 0);
        // SAFETY: the module is loaded until `self` is dropped, and the out-pointers are to locals.
        unsafe {
            call!(cuModuleGetFunction(&mut function, module.0 as sys::CUmodule, name.as_ptr()))?;
            call!(cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
            let dynamic = self.shared_limit - fixed;
            call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))?;
            // Kernels share an SM only if they agree on how its memory is split.
            call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))?;
        }
        Ok(Function(function as usize))
    }

    unsafe fn copy_in(&self, to: Address, from: &[u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for `to`; the driver has read pageable memory by the time it returns.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.compute())) }
    }

    unsafe fn send(&self, stream: Stream, to: Address, from: &[u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for `to`, and for pinned memory, which is freed only when the streams are idle.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.stream_of(stream))) }
    }

    unsafe fn write_back(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to as *mut c_void, from, bytes, self.stream_of(Stream::Back))) }
    }

    fn order(&self, earlier: Stream, later: Stream) -> Result<()> {
        self.bind()?;
        // SAFETY: the event and the streams are ours.
        unsafe {
            call!(cuEventRecord(self.event, self.stream_of(earlier)))?;
            call!(cuStreamWaitEvent(self.stream_of(later), self.event, 0))
        }
    }

    unsafe fn upload(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(cuMemcpyHtoD_v2(to, from as *const c_void, bytes)) }
    }

    unsafe fn copy_out(&self, to: &mut [u8], from: Address) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for `from`, and `to` outlives the wait.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.compute()))? };
        self.synchronize()
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(cuMemcpyAsync(to, from, bytes, self.compute())) }
    }

    unsafe fn launch(&self, function: Function, shape: Shape, arguments: *const c_void) -> Result<()> {
        self.bind()?;
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        // Two blocks that each take half of the shared memory do not fit together.
        let least_shared = if shape.spread && self.overlaps_launches { self.shared_limit as u32 / 2 } else { 0 };
        let config = sys::CUlaunchConfig {
            gridDimX: shape.grid[0],
            gridDimY: shape.grid[1],
            gridDimZ: shape.grid[2],
            blockDimX: shape.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shape.shared.max(least_shared),
            hStream: self.compute(),
            attrs: &mut overlap,
            numAttrs: self.overlaps_launches.into(),
        };
        let mut parameters = [arguments.cast_mut()];
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        unsafe { call!(cuLaunchKernelEx(&config, function.0 as sys::CUfunction, parameters.as_mut_ptr(), null_mut())) }
    }

    fn capture(&self, record: &mut dyn FnMut() -> Result<()>) -> Result<Graph> {
        self.bind()?;
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the stream is ours, the capture is ended on every path, and the out-pointers are to locals.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.compute(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            let recorded = record();
            let ended = call!(cuStreamEndCapture(self.compute(), &mut graph));
            let built =
                recorded.and(ended).and_then(|()| call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            if !graph.is_null() {
                call!(cuGraphDestroy(graph))?;
            }
            built?;
        }
        self.own(Owned::Graph(executable as usize));
        Ok(Graph(executable as usize))
    }

    fn replay(&self, graph: Graph) -> Result<()> {
        self.bind()?;
        // SAFETY: the graph, and all that its launches touch, live until `self` is dropped.
        unsafe { call!(cuGraphLaunch(graph.0 as sys::CUgraphExec, self.compute())) }
    }

    fn synchronize(&self) -> Result<()> {
        self.bind()?;
        // SAFETY: the stream is ours.
        unsafe { call!(cuStreamSynchronize(self.compute())) }
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        self.bind()?;
        // SAFETY: the stream is ours.
        match unsafe { sys::cuStreamQuery(self.stream_of(stream)) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.result().map(|()| true).map_err(|error| describe("cuStreamQuery", error)),
        }
    }
}

impl Drop for Cuda {
    /// Errors are ignored: after a fault every call fails, and the context takes the rest with it.
    fn drop(&mut self) {
        let _ = self.bind();
        // SAFETY: the streams are idle before anything is freed, and each resource is freed once.
        unsafe {
            let _ = self.streams.map(|stream| sys::cuStreamSynchronize(stream));
            for resource in self.owned.get_mut().expect("no holder of this lock panics").drain(..) {
                let _ = match resource {
                    Owned::Memory(address) => sys::cuMemFree_v2(address),
                    Owned::Pinned(pointer) => sys::cuMemFreeHost(ptr::with_exposed_provenance_mut(pointer)),
                    #[cfg(target_os = "linux")]
                    Owned::Registered(mut map) => sys::cuMemHostUnregister(map.as_mut_ptr().cast()),
                    Owned::Module(module) => sys::cuModuleUnload(module as sys::CUmodule),
                    Owned::Graph(graph) => sys::cuGraphExecDestroy(graph as sys::CUgraphExec),
                };
            }
            let _ = sys::cuEventDestroy_v2(self.event);
            let _ = self.streams.map(|stream| sys::cuStreamDestroy_v2(stream));
            if !self.green_context.is_null() {
                let _ = sys::cuGreenCtxDestroy(self.green_context);
            }
            let _ = sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    #[test]
    fn only_free_blocks_of_a_huge_page_or_more_count() {
        let zones = "Node 0, zone    DMA32   9  9  9  9  9  9  9  9  9  1  2\nNode 0, zone   Normal 900 90  9  9  9  9  9  9  9  3  0\n";
        assert_eq!(super::huge_page_bytes_in(zones), (2 + 8 + 6) << 20);
    }
}
