//! A driver with no card: the host's C++ compiler builds the kernels against `cuda/platform/emulator.h`.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, ptr};

use libloading::Library;

use super::{Address, Card, Driver, Function, Graph, Module, Shape, Stream};
use crate::gpu::jit::{Compiler, Source, Variant};
use crate::{Error, Result};

type Entry = unsafe extern "C" fn(*const u32, u32, u32, *const c_void);

pub struct HostCompiler;

impl Compiler for HostCompiler {
    fn name(&self) -> String {
        "the host's C++ compiler".into()
    }

    fn platform(&self) -> &'static str {
        "platform/emulator.h"
    }

    fn compile(&self, variant: &Variant, source: &Source, _architecture: &str) -> Result<(Vec<u8>, String)> {
        let folder = tempfile::tempdir().unwrap();
        for (path, text) in &source.headers {
            let path = folder.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, &**text).unwrap();
        }
        fs::write(folder.path().join("kernel.cpp"), &source.main).unwrap();
        let output = Command::new("c++")
            .args(["-std=c++17", "-O1", "-march=native", "-shared", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing"])
            .args(["-U_FORTIFY_SOURCE", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"])
            .args(["-w", "-I.", "kernel.cpp", "-o", "kernel.so"])
            .current_dir(&folder)
            .output()
            .expect("the emulator needs a C++ compiler named c++");
        if !output.status.success() {
            return Err(Error::Device(format!("{variant}: {}", String::from_utf8_lossy(&output.stderr))));
        }
        Ok((fs::read(folder.path().join("kernel.so")).unwrap(), String::new()))
    }
}

/// What a test can make the system and the driver do wrong.
#[derive(Default)]
pub struct Faults {
    /// The bytes that the system will still pin.
    pub pinnable: AtomicUsize,
    /// A graph has ended when its launch returns, as under some profilers.
    pub graphs_block: AtomicBool,
    pub copy_stream_fails: AtomicBool,
    /// The host is put aside whenever it looks at the compute stream, so the card runs as far ahead as it may.
    pub host_lags: AtomicBool,
    /// No stream runs dry, and a call that waits for one does not return.
    pub hangs: AtomicBool,
}

impl Faults {
    pub fn none() -> Arc<Faults> {
        Arc::new(Faults { pinnable: usize::MAX.into(), ..Faults::default() })
    }
}

struct Launch {
    entry: Entry,
    shape: Shape,
    arguments: Vec<u64>,
}

impl Launch {
    fn run(&self) {
        let Shape { grid, threads, shared, .. } = self.shape;
        // SAFETY: the entry's library is still loaded, and the caller of `launch` vouched for the arguments.
        unsafe { (self.entry)(grid.as_ptr(), threads, shared, self.arguments.as_ptr().cast()) };
    }
}

/// To, from, and bytes.
type Transfer = (Address, Address, usize);

pub struct Emulator {
    card: Card,
    allocations: Mutex<Vec<(Address, Layout)>>,
    /// The files stay, or the loader could take a new one for an old one.
    libraries: Mutex<Vec<(Library, tempfile::TempPath)>>,
    /// The copy stream's copies and the write-backs, which read and write only when they are waited for.
    in_flight: Mutex<Vec<Transfer>>,
    written_back: Mutex<Vec<Transfer>>,
    /// Each kernel, with the bytes of its arguments.
    functions: Mutex<Vec<(Entry, usize)>>,
    recording: Mutex<Option<Vec<Launch>>>,
    graphs: Mutex<Vec<Arc<Vec<Launch>>>>,
    /// A graph runs beside the host. All else on the compute stream waits for it, and then runs at once.
    running: Mutex<Option<JoinHandle<()>>>,
    faults: Arc<Faults>,
}

impl Emulator {
    pub fn new(faults: Arc<Faults>) -> Emulator {
        let [name, architecture, runtime] = ["emulator", "host", "none"].map(String::from);
        let card = Card {
            name,
            architecture,
            runtime,
            cuda_major: None,
            sm_count: 4,
            whole_sm_count: 4,
            unified_memory: false,
        };
        let (allocations, libraries, in_flight, written_back, functions, recording, graphs, running) =
            Default::default();
        Emulator {
            card,
            allocations,
            libraries,
            in_flight,
            written_back,
            functions,
            recording,
            graphs,
            running,
            faults,
        }
    }
}

impl Driver for Emulator {
    fn card(&self) -> &Card {
        &self.card
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(1 << 32)
    }

    fn total_bytes(&self) -> Result<usize> {
        self.free_bytes()
    }

    /// Filled with NaN, so that a read of what nothing wrote shows.
    fn allocate(&self, bytes: usize) -> Result<Address> {
        let layout = Layout::from_size_align(bytes.max(1), 256).unwrap();
        // SAFETY: the layout is not empty, and the write stays inside it.
        let address = unsafe {
            let pointer = alloc::alloc(layout);
            assert!(!pointer.is_null());
            pointer.write_bytes(0xFF, bytes);
            pointer as Address
        };
        self.allocations.lock().unwrap().push((address, layout));
        Ok(address)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Address> {
        let taken =
            self.faults.pinnable.try_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes));
        taken.map_err(|_| Error::Device("no more memory can be pinned".into()))?;
        self.allocate(bytes)
    }

    fn load_module(&self, code: &[u8]) -> Result<Module> {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        fs::write(&path, code).unwrap();
        let mut libraries = self.libraries.lock().unwrap();
        // SAFETY: the library is our own kernel source, and has no initialisers.
        libraries.push((unsafe { Library::new(path.as_os_str()) }.unwrap(), path));
        Ok(Module(libraries.len() - 1))
    }

    fn function(&self, module: Module, entry: &str) -> Result<Function> {
        let (library, mut functions) = (&self.libraries.lock().unwrap()[module.0].0, self.functions.lock().unwrap());
        // SAFETY: `ENTRY` defines the symbols with these types.
        functions.push(unsafe {
            let bytes = **library.get::<*const usize>(format!("argument_bytes_{entry}").as_bytes()).unwrap();
            (*library.get::<Entry>(format!("emulate_{entry}").as_bytes()).unwrap(), bytes)
        });
        Ok(Function(functions.len() - 1))
    }

    unsafe fn copy_in(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `to`.
        unsafe { self.copy(to, from.as_ptr() as Address, from.len()) }
    }

    /// The copy stream spoils its target at once, so that both a late reader and an early one show.
    unsafe fn send(&self, stream: Stream, to: Address, from: &[u8]) -> Result<()> {
        if stream == Stream::Compute {
            // SAFETY: the caller vouches for `to`.
            return unsafe { self.copy_in(to, from) };
        }
        if self.faults.copy_stream_fails.load(Ordering::Relaxed) {
            return Err(Error::Device("the transfer failed".into()));
        }
        self.in_flight.lock().unwrap().push((to, from.as_ptr() as Address, from.len()));
        // SAFETY: as above.
        unsafe { (to as *mut u8).write_bytes(0xFF, from.len()) };
        Ok(())
    }

    unsafe fn write_back(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.written_back.lock().unwrap().push((to, from, bytes));
        // SAFETY: the caller vouches for `to`.
        unsafe { (to as *mut u8).write_bytes(0xFF, bytes) };
        Ok(())
    }

    fn order(&self, earlier: Stream, _later: Stream) -> Result<()> {
        if earlier == Stream::Compute {
            return self.synchronize();
        }
        // SAFETY: the callers of `send` vouched for these addresses.
        self.in_flight.lock().unwrap().drain(..).try_for_each(|(to, from, bytes)| unsafe { self.copy(to, from, bytes) })
    }

    unsafe fn upload(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy(to, from, bytes) }
    }

    unsafe fn copy_out(&self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the caller vouches for `from`.
        unsafe { self.copy(to.as_mut_ptr() as Address, from, to.len()) }
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller vouches for both ranges, and addresses are the host's.
        unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
        Ok(())
    }

    unsafe fn launch(&self, function: Function, shape: Shape, arguments: *const c_void) -> Result<()> {
        let (entry, bytes) = self.functions.lock().unwrap()[function.0];
        let mut launch = Launch { entry, shape, arguments: vec![0; bytes.div_ceil(8)] };
        // SAFETY: the caller vouches that `arguments` is the kernel's parameter.
        unsafe { ptr::copy_nonoverlapping(arguments.cast::<u8>(), launch.arguments.as_mut_ptr().cast(), bytes) };
        match &mut *self.recording.lock().unwrap() {
            Some(launches) => launches.push(launch),
            None => self.synchronize().map(|()| launch.run())?,
        }
        Ok(())
    }

    fn capture(&self, record: &mut dyn FnMut() -> Result<()>) -> Result<Graph> {
        *self.recording.lock().unwrap() = Some(Vec::new());
        let recorded = record();
        let mut graphs = self.graphs.lock().unwrap();
        graphs.push(Arc::new(self.recording.lock().unwrap().take().unwrap()));
        recorded.map(|()| Graph(graphs.len() - 1))
    }

    fn replay(&self, graph: Graph) -> Result<()> {
        self.synchronize()?;
        let launches = self.graphs.lock().unwrap()[graph.0].clone();
        *self.running.lock().unwrap() = Some(thread::spawn(move || launches.iter().for_each(Launch::run)));
        if self.faults.graphs_block.load(Ordering::Relaxed) { self.synchronize() } else { Ok(()) }
    }

    fn synchronize(&self) -> Result<()> {
        while self.faults.hangs.load(Ordering::Relaxed) {
            thread::sleep(Duration::from_millis(1));
        }
        self.running.lock().unwrap().take().map_or(Ok(()), JoinHandle::join).unwrap();
        Ok(())
    }

    /// One of a stream's copies arrives with each look.
    fn is_idle(&self, stream: Stream) -> Result<bool> {
        if self.faults.hangs.load(Ordering::Relaxed) {
            return Ok(false);
        }
        if stream == Stream::Compute {
            let is_running = || self.running.lock().unwrap().as_ref().is_some_and(|graph| !graph.is_finished());
            if is_running() {
                let lags = self.faults.host_lags.load(Ordering::Relaxed);
                thread::sleep(Duration::from_micros(if lags { 200_000 } else { 100 }));
            }
            return if is_running() { Ok(false) } else { self.synchronize().map(|()| true) };
        }
        let copies = if stream == Stream::Back { &self.written_back } else { &self.in_flight };
        let Some((to, from, bytes)) = copies.lock().unwrap().extract_if(.., |_| true).next() else { return Ok(true) };
        // SAFETY: the caller of `send` or `write_back` vouched for the addresses.
        unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
        Ok(false)
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.synchronize().unwrap();
        for &(address, layout) in self.allocations.get_mut().unwrap().iter() {
            // SAFETY: each was allocated with this layout, and is freed once.
            unsafe { alloc::dealloc(address as *mut u8, layout) };
        }
    }
}
