//! The driver seam on HIP.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::{transmute, zeroed};
use std::ptr::null_mut;
use std::sync::Mutex;

use hip_sys::hiprt::{self as sys, hipDeviceAttribute_t as Attribute, hipError_t, hipMemcpyKind as Direction};

use super::{Address, Card, Driver, Function, Graph, Module, Shape, Stream};
use crate::{Error, Result};

/// As `hipRuntimeGetVersion` gives it: 6.0.
const OLDEST_RUNTIME: i32 = 60_000_000;

/// Processors' own graphics. Early releases of ROCm 6 call no card integrated.
const INTEGRATED: [&str; 8] = ["gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"];

/// A function of the runtime, whose status can be had as a number. The bindings' enum lacks the codes of later
/// releases, and a Rust enum may hold no other value.
trait Numbered {
    type Function;
    fn numbered(self) -> Self::Function;
}

macro_rules! number_each_arity {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Numbered for unsafe extern "C" fn($first, $($rest),*) -> hipError_t {
            type Function = unsafe extern "C" fn($first, $($rest),*) -> u32;
            fn numbered(self) -> Self::Function {
                // SAFETY: the enum is returned as a u32.
                unsafe { transmute::<Self, Self::Function>(self) }
            }
        }
        number_each_arity!($($rest)*);
    };
}
number_each_arity!(A B C D E F G H I J K);

/// Calls the runtime for its status. Must stand in an `unsafe` block.
macro_rules! status {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let function: unsafe extern "C" fn($(status!(@any $argument)),*) -> hipError_t = sys::$function;
        function.numbered()($($argument),*)
    }};
    (@any $argument:expr) => { _ };
}

/// Calls the runtime and names the call in its error. Must stand in an `unsafe` block.
macro_rules! call {
    ($function:ident $arguments:tt) => {
        checked(stringify!($function), status!($function $arguments))
    };
}

fn checked(call: &str, status: u32) -> Result<()> {
    if status == hipError_t::hipSuccess as u32 {
        return Ok(());
    }
    type Name<Status> = unsafe extern "C" fn(Status) -> *const c_char;
    // SAFETY: the enum is passed as a u32, and the runtime gives a static string for any value.
    let name = unsafe { CStr::from_ptr(transmute::<Name<hipError_t>, Name<u32>>(sys::hipGetErrorName)(status)) };
    Err(Error::Device(format!("HIP's {call} failed with {}", name.to_string_lossy())))
}

fn text(field: &[c_char]) -> String {
    field.iter().take_while(|&&byte| byte != 0).map(|&byte| byte as u8 as char).collect()
}

enum Owned {
    Memory(usize),
    Pinned(usize),
    Module(usize),
    Graph(usize),
}

pub struct Hip {
    card: Card,
    device: i32,
    /// By [`Stream`].
    streams: [sys::hipStream_t; 3],
    /// A wait is for the record before it, so one event serves every wait.
    event: sys::hipEvent_t,
    owned: Mutex<Vec<Owned>>,
    /// The runtime reads a module's image when a kernel is first used.
    images: Mutex<Vec<Vec<u8>>>,
}

// SAFETY: HIP's handles may be used from any thread, and every method selects the device for its own.
unsafe impl Send for Hip {}
// SAFETY: as above; the runtime serialises calls itself.
unsafe impl Sync for Hip {}

impl Hip {
    /// Starts the runtime, and counts its cards.
    pub fn count() -> Result<usize> {
        let mut count = 0;
        // SAFETY: the out-pointer is to a local.
        if unsafe { status!(hipGetDeviceCount(&mut count)) } == hipError_t::hipErrorNoDevice as u32 || count == 0 {
            return Err(Error::NoDevice(
                "the HIP runtime finds no card that it supports: check HIP_VISIBLE_DEVICES, or try a newer ROCm".into(),
            ));
        }
        Ok(count as usize)
    }

    pub fn open(index: usize) -> Result<Hip> {
        let (mut version, count, device) = (0, Hip::count()?, index as i32);
        let (mut streams, mut event) = ([null_mut(); 3], null_mut());
        // SAFETY: each out-pointer is to a local of the right type. Every release exports `hipGetDeviceProperties`
        // with the layout of ROCm 5, which the bindings have, and all of whose fields may be zero.
        unsafe {
            call!(hipRuntimeGetVersion(&mut version))?;
            let runtime = format!("ROCm {}.{}", version / 10_000_000, version / 100_000 % 100);
            if version < OLDEST_RUNTIME {
                return Err(Error::MissingLibrary(format!("{runtime} is too old: install 6.3 or later")));
            }
            if index >= count {
                return Err(Error::Device(format!("there is no HIP card {index}: the runtime counts {count}, from 0")));
            }
            let mut properties: sys::hipDeviceProp_t = zeroed();
            call!(hipGetDeviceProperties(&mut properties, device))?;
            // The runtime leaves this field of the old layout at 0.
            let mut integrated = 0;
            call!(hipDeviceGetAttribute(&mut integrated, Attribute::hipDeviceAttributeIntegrated, device))?;
            // Features follow a colon, and code that names none runs with any.
            let architecture = text(&properties.gcnArchName).split(':').next().unwrap_or_default().to_owned();
            let card = Card {
                name: text(&properties.name),
                // On RDNA the runtime counts pairs of compute units.
                sm_count: 2 * properties.multiProcessorCount as usize,
                whole_sm_count: 2 * properties.multiProcessorCount as usize,
                unified_memory: integrated != 0 || INTEGRATED.contains(&&*architecture),
                architecture,
                runtime,
                cuda_major: None,
            };
            call!(hipSetDevice(device))?;
            for stream in &mut streams {
                call!(hipStreamCreateWithFlags(stream, sys::hipStreamNonBlocking))?;
            }
            call!(hipEventCreateWithFlags(&mut event, sys::hipEventDisableTiming))?;
            let (owned, images) = Default::default();
            Ok(Hip { card, device, streams, event, owned, images })
        }
    }

    /// Selects the device for this thread, and gives the stream's stream.
    fn bind(&self, stream: Stream) -> Result<sys::hipStream_t> {
        // SAFETY: the device was counted.
        unsafe { call!(hipSetDevice(self.device))? };
        Ok(self.streams[stream as usize])
    }

    fn own(&self, resource: Owned) {
        self.owned.lock().expect("no holder of this lock panics").push(resource);
    }

    /// Free and total bytes.
    fn memory(&self) -> Result<(usize, usize)> {
        self.bind(Stream::Compute)?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the out-pointers are to locals.
        unsafe { call!(hipMemGetInfo(&mut free, &mut total))? };
        Ok((free, total))
    }

    /// With pageable memory on either side, the runtime has copied by the time it returns.
    ///
    /// # Safety
    /// Both ranges are allocated on their sides, and stay so until the copy has run.
    unsafe fn queue_copy(
        &self,
        stream: Stream,
        to: Address,
        from: Address,
        bytes: usize,
        way: Direction,
    ) -> Result<()> {
        let stream = self.bind(stream)?;
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(hipMemcpyAsync(to as *mut c_void, from as *const c_void, bytes, way, stream)) }
    }
}

impl Driver for Hip {
    fn card(&self) -> &Card {
        &self.card
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.memory()?.0)
    }

    fn total_bytes(&self) -> Result<usize> {
        Ok(self.memory()?.1)
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let (free, mut pointer) = (self.free_bytes()?, null_mut());
        // SAFETY: the device is selected, and the out-pointer is to a local.
        let status = unsafe { status!(hipMalloc(&mut pointer, bytes)) };
        if status == hipError_t::hipErrorOutOfMemory as u32 {
            return Err(Error::OutOfMemory { what: "the model".into(), memory: "VRAM", needed: bytes, free });
        }
        checked("hipMalloc", status)?;
        self.own(Owned::Memory(pointer as usize));
        Ok(pointer as Address)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Address> {
        self.bind(Stream::Compute)?;
        let (mut pointer, mut on_card) = (null_mut(), null_mut());
        // SAFETY: the out-pointers are to locals. Coherent memory is not cached by the card, so each side sees what the
        // other wrote.
        unsafe {
            call!(hipHostMalloc(
                &mut pointer,
                bytes,
                sys::hipHostMallocMapped | sys::hipHostMallocCoherent | sys::hipHostMallocPortable
            ))?;
            self.own(Owned::Pinned(pointer as usize));
            call!(hipHostGetDevicePointer(&mut on_card, pointer, 0))?;
        }
        if on_card != pointer {
            return Err(Error::Unsupported("this HIP runtime gives pinned memory another address on the card".into()));
        }
        Ok(pointer as Address)
    }

    fn load_module(&self, code: &[u8]) -> Result<Module> {
        self.bind(Stream::Compute)?;
        let (image, mut module) = (code.to_vec(), null_mut());
        // SAFETY: the image is whole, as the cache has checked, and is kept for as long as the module.
        unsafe { call!(hipModuleLoadData(&mut module, image.as_ptr().cast()))? };
        self.images.lock().expect("no holder of this lock panics").push(image);
        self.own(Owned::Module(module as usize));
        Ok(Module(module as usize))
    }

    fn function(&self, module: Module, entry: &str) -> Result<Function> {
        self.bind(Stream::Compute)?;
        let (name, mut function) = (CString::new(entry).expect("an entry's name has no NUL"), null_mut());
        // SAFETY: the module is loaded until `self` is dropped, and the out-pointer is to a local.
        unsafe { call!(hipModuleGetFunction(&mut function, module.0 as sys::hipModule_t, name.as_ptr()))? };
        Ok(Function(function as usize))
    }

    unsafe fn copy_in(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `to`; the runtime has read pageable memory by the time it returns.
        unsafe {
            self.queue_copy(Stream::Compute, to, from.as_ptr() as Address, from.len(), Direction::hipMemcpyHostToDevice)
        }
    }

    unsafe fn send(&self, stream: Stream, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `to`, and for pinned memory, which is freed only when the streams are idle.
        unsafe { self.queue_copy(stream, to, from.as_ptr() as Address, from.len(), Direction::hipMemcpyHostToDevice) }
    }

    unsafe fn write_back(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.queue_copy(Stream::Back, to, from, bytes, Direction::hipMemcpyDeviceToHost) }
    }

    fn order(&self, earlier: Stream, later: Stream) -> Result<()> {
        let (earlier, later) = (self.bind(earlier)?, self.streams[later as usize]);
        // SAFETY: the event and the streams are ours.
        unsafe {
            call!(hipEventRecord(self.event, earlier))?;
            call!(hipStreamWaitEvent(later, self.event, 0))
        }
    }

    unsafe fn upload(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.bind(Stream::Compute)?;
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(hipMemcpy(to as *mut c_void, from as *const c_void, bytes, Direction::hipMemcpyHostToDevice)) }
    }

    unsafe fn copy_out(&self, to: &mut [u8], from: Address) -> Result<()> {
        let host = to.as_mut_ptr() as Address;
        // SAFETY: the caller vouches for `from`, and `to` outlives the wait.
        unsafe { self.queue_copy(Stream::Compute, host, from, to.len(), Direction::hipMemcpyDeviceToHost)? };
        self.synchronize()
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.queue_copy(Stream::Compute, to, from, bytes, Direction::hipMemcpyDefault) }
    }

    unsafe fn launch(&self, function: Function, shape: Shape, arguments: *const c_void) -> Result<()> {
        let (stream, function) = (self.bind(Stream::Compute)?, function.0 as sys::hipFunction_t);
        let Shape { grid: [x, y, z], threads, shared, .. } = shape;
        let mut parameters = [arguments.cast_mut()];
        // SAFETY: the caller vouches for the arguments, which the runtime copies before it returns, in a capture too.
        unsafe {
            call!(hipModuleLaunchKernel(
                function,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared,
                stream,
                parameters.as_mut_ptr(),
                null_mut()
            ))
        }
    }

    fn capture(&self, record: &mut dyn FnMut() -> Result<()>) -> Result<Graph> {
        let stream = self.bind(Stream::Compute)?;
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the stream is ours, the capture is ended on every path, and the out-pointers are to locals.
        unsafe {
            call!(hipStreamBeginCapture(stream, sys::hipStreamCaptureMode::hipStreamCaptureModeRelaxed))?;
            let recorded = record();
            let ended = call!(hipStreamEndCapture(stream, &mut graph));
            let built = recorded
                .and(ended)
                .and_then(|()| call!(hipGraphInstantiate(&mut executable, graph, null_mut(), null_mut(), 0)));
            if !graph.is_null() {
                call!(hipGraphDestroy(graph))?;
            }
            built?;
        }
        self.own(Owned::Graph(executable as usize));
        Ok(Graph(executable as usize))
    }

    fn replay(&self, graph: Graph) -> Result<()> {
        let stream = self.bind(Stream::Compute)?;
        // SAFETY: the graph, and all that its launches touch, live until `self` is dropped.
        unsafe { call!(hipGraphLaunch(graph.0 as sys::hipGraphExec_t, stream)) }
    }

    fn synchronize(&self) -> Result<()> {
        let stream = self.bind(Stream::Compute)?;
        // SAFETY: the stream is ours.
        unsafe { call!(hipStreamSynchronize(stream)) }
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        let stream = self.bind(stream)?;
        // SAFETY: the stream is ours.
        match unsafe { status!(hipStreamQuery(stream)) } {
            status if status == hipError_t::hipErrorNotReady as u32 => Ok(false),
            status => checked("hipStreamQuery", status).map(|()| true),
        }
    }
}

impl Drop for Hip {
    /// Errors are ignored: after a fault every call fails.
    fn drop(&mut self) {
        let _ = self.synchronize();
        // SAFETY: the streams are idle before anything is freed, and each resource is freed once, the newest first.
        unsafe {
            let _ = self.streams.map(|stream| status!(hipStreamSynchronize(stream)));
            for resource in self.owned.get_mut().expect("no holder of this lock panics").drain(..).rev() {
                match resource {
                    Owned::Memory(pointer) => status!(hipFree(pointer as *mut c_void)),
                    Owned::Pinned(pointer) => status!(hipHostFree(pointer as *mut c_void)),
                    Owned::Module(module) => status!(hipModuleUnload(module as sys::hipModule_t)),
                    Owned::Graph(graph) => status!(hipGraphExecDestroy(graph as sys::hipGraphExec_t)),
                };
            }
            status!(hipEventDestroy(self.event));
            for stream in self.streams {
                status!(hipStreamDestroy(stream));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a machine with no AMD card"]
    fn without_a_card_the_runtime_says_so_and_names_any_status() {
        assert!(matches!(Hip::open(0), Err(Error::NoDevice(why)) if why.contains("finds no card")));
        assert_eq!(checked("hipFree", 2).unwrap_err().to_string(), "HIP's hipFree failed with hipErrorOutOfMemory");
        assert!(checked("hipFree", 12_345).is_err());
    }
}
