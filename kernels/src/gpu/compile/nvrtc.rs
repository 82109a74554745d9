//! NVIDIA's run-time compiler, which does not come with the driver and so is looked for.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use libloading::Library;

use super::{Compiler, Variant};
use crate::{Error, Result};

#[cfg(not(windows))]
const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];
#[cfg(windows)]
const NAMES: [&str; 2] = ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"];

const MISSING: &str = "NVRTC, CUDA's run-time compiler, was not found: install version 12.1 or later (the CUDA toolkit, \
                       or conda-forge's cuda-nvrtc), and set CUDA_PATH to its prefix unless it is on the library path";

type Program = *mut c_void;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, *const c_void, *const c_void) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, *const *const c_char) -> c_int;
type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Fetch = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;

pub struct Nvrtc {
    library: Library,
    version: (c_int, c_int),
}

impl Nvrtc {
    /// Looks under `CUDA_PATH`, on the library path, then under `CONDA_PREFIX` and the toolkit's usual prefix.
    pub fn load() -> Result<Nvrtc> {
        let under = |prefix: Option<PathBuf>| {
            prefix.into_iter().flat_map(|prefix| ["lib64", "lib", "bin", "bin/x64"].map(|folder| prefix.join(folder)))
        };
        let variable = |name| std::env::var_os(name).map(PathBuf::from);
        let folders = under(variable("CUDA_PATH"))
            .chain([PathBuf::new()])
            .chain(under(variable("CONDA_PREFIX")))
            .chain(under(Some("/usr/local/cuda".into())));
        let library = folders
            .flat_map(|folder| NAMES.map(|name| folder.join(name)))
            // SAFETY: loading the vendor's library runs its initialisers, as linking to it would.
            .find_map(|path| unsafe { Library::new(path.as_os_str()) }.ok())
            .ok_or_else(|| Error::MissingLibrary(MISSING.into()))?;
        let mut nvrtc = Nvrtc { library, version: (0, 0) };
        // SAFETY: this is the function's type, and the out-pointers are to integers.
        unsafe { nvrtc.symbol::<Version>("nvrtcVersion")?(&mut nvrtc.version.0, &mut nvrtc.version.1) };
        if nvrtc.version < (12, 1) {
            return Err(Error::MissingLibrary(format!("{} is too old: install version 12.1 or later", nvrtc.name())));
        }
        Ok(nvrtc)
    }

    /// # Safety
    /// `F` is the function's type.
    unsafe fn symbol<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.library.get::<F>(name.as_bytes()) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| Error::MissingLibrary(format!("this NVRTC has no {name}; install a newer one")))
    }

    /// # Safety
    /// `program` is alive, and `what` is `CUBIN` or `ProgramLog`.
    unsafe fn fetch(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: both pairs of functions have these types, and the second writes the size that the first gave.
        unsafe {
            self.symbol::<Size>(&format!("nvrtcGet{what}Size"))?(program, &mut size);
            let mut bytes = vec![0; size];
            self.symbol::<Fetch>(&format!("nvrtcGet{what}"))?(program, bytes.as_mut_ptr());
            Ok(bytes)
        }
    }
}

impl Compiler for Nvrtc {
    fn name(&self) -> String {
        format!("NVRTC {}.{}", self.version.0, self.version.1)
    }

    fn platform(&self) -> &'static str {
        include_str!("../../../cuda/platform.cuh")
    }

    fn compile(&self, variant: &Variant, source: &str, architecture: &str) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).expect("kernel source has no NUL");
        let options =
            [&format!("--gpu-architecture={architecture}"), "--std=c++17", "--device-as-default-execution-space"]
                .map(text);
        let pointers = options.each_ref().map(|option| option.as_ptr());
        let (source, name, mut program) = (text(source), text(variant.family.name), null_mut());
        // SAFETY: these are the functions' types, every string outlives its call, and the program is destroyed once.
        let (status, log, code) = unsafe {
            if self.symbol::<Create>("nvrtcCreateProgram")?(
                &mut program,
                source.as_ptr(),
                name.as_ptr(),
                0,
                null(),
                null(),
            ) != 0
            {
                return Err(Error::Device(format!("{} cannot start on {variant}", self.name())));
            }
            let status =
                self.symbol::<Compile>("nvrtcCompileProgram")?(program, pointers.len() as c_int, pointers.as_ptr());
            let results = (status, self.fetch(program, "ProgramLog"), self.fetch(program, "CUBIN"));
            self.symbol::<Destroy>("nvrtcDestroyProgram")?(&mut program);
            results
        };
        if status == 0 {
            return code;
        }
        let log = String::from_utf8_lossy(&log?).into_owned();
        let errors: Vec<&str> = log.lines().filter(|line| line.contains("error")).take(3).collect();
        Err(Error::Device(format!(
            "{} cannot compile {variant} for {architecture}: {}",
            self.name(),
            errors.join("; ")
        )))
    }
}
