//! The vendors' run-time compilers, NVRTC and hiprtc, which have the same calls. Neither comes with a gaming driver.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use libloading::Library;

use super::{Compiler, Source, Variant};
use crate::gpu::{Vendor, system};
use crate::{Error, Result};

/// What differs between the two.
struct Dialect {
    name: &'static str,
    /// Of every function's name.
    prefix: &'static str,
    /// What the functions that fetch machine code call it.
    code: &'static str,
    oldest: (c_int, c_int),
    remedy: &'static str,
    platform: &'static str,
    architecture_option: &'static str,
    options: &'static [&'static str],
}

const NVRTC: Dialect = Dialect {
    name: "NVRTC",
    prefix: "nvrtc",
    code: "CUBIN",
    oldest: (12, 1),
    remedy: "(the CUDA toolkit, or conda-forge's cuda-nvrtc), and set CUDA_PATH to its prefix unless it is on the \
             library path",
    platform: "platform/cuda.cuh",
    architecture_option: "--gpu-architecture",
    options: &["--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"],
};

const HIPRTC: Dialect = Dialect {
    name: "hiprtc",
    prefix: "hiprtc",
    code: "Code",
    oldest: (6, 0),
    remedy: "install ROCm or the HIP SDK, version 6.3 or later (or conda-forge's hip-runtime-amd), and set HIP_PATH to \
             its prefix unless it is on the library path",
    platform: "platform/hip.cuh",
    architecture_option: "--offload-arch",
    // The kernels read bytes as words, and say where a product must be rounded.
    options: &[
        "-std=c++17",
        "-O3",
        "-fno-strict-aliasing",
        "-ffp-contract=on",
        "-Rpass-analysis=kernel-resource-usage",
    ],
};

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Fetch = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
type Integers = unsafe extern "C" fn(*mut c_int) -> c_int;

fn open(path: &Path) -> Option<Library> {
    // SAFETY: loading the vendor's library runs its initialisers, as linking to it would.
    unsafe { Library::new(path.as_os_str()) }.ok()
}

pub struct Rtc {
    dialect: &'static Dialect,
    library: Library,
    /// NVRTC opens this by its bare name, which finds it off the library path only if it is loaded already.
    builtins: Option<Library>,
    version: String,
}

impl Rtc {
    /// The first that is installed, knows the architecture, and writes code that a driver for `cuda_major` loads.
    pub fn nvrtc(architecture: &str, cuda_major: Option<i32>) -> Result<Rtc> {
        let capability = architecture.trim_start_matches("sm_").parse().unwrap_or(0);
        let mut passed_over = Vec::new();
        for (mut rtc, version, path) in Rtc::installed(Vendor::Cuda, &NVRTC) {
            let flaw = match cuda_major {
                _ if version < NVRTC.oldest => "is too old".into(),
                Some(major) if version.0 > major => format!("needs a newer driver than this one for CUDA {major}"),
                _ if !rtc.capabilities()?.contains(&capability) => format!("does not know {architecture}"),
                _ => {
                    rtc.builtins = open(&path.with_file_name(system::nvrtc_builtins_name(version)));
                    return Ok(rtc);
                }
            };
            passed_over.push(format!("{} {flaw}", rtc.name()));
        }
        if let Some(major) = cuda_major.filter(|&major| major < NVRTC.oldest.0) {
            return Err(Error::MissingLibrary(format!("the driver is for CUDA {major}: install release 525 or later")));
        }
        // NVRTC 13 has dropped Pascal and Volta.
        let major = if capability < 75 { 12 } else { cuda_major.unwrap_or(13).min(13) };
        passed_over.dedup();
        let cause = match passed_over.is_empty() {
            true => "NVRTC, the compiler of the GPU's kernels, was not found".into(),
            false => passed_over.join(", and "),
        };
        let wanted = if major == 12 { "12.9" } else { "13" };
        Err(Error::NoNvrtc { major, why: format!("{cause}: install NVRTC {wanted} {}", NVRTC.remedy) })
    }

    pub fn hiprtc() -> Result<Rtc> {
        let remedy = HIPRTC.remedy;
        let Some((rtc, version, _)) = Rtc::installed(Vendor::Hip, &HIPRTC).next() else {
            let why = format!("hiprtc, the compiler of the GPU's kernels, was not found: {remedy}");
            return Err(Error::MissingLibrary(why));
        };
        if version < HIPRTC.oldest {
            return Err(Error::MissingLibrary(format!("{} is too old: {remedy}", rtc.name())));
        }
        Ok(Rtc { version: rtc.ask_release()?, ..rtc })
    }

    /// In the order to try, each with its version and its path.
    fn installed(vendor: Vendor, dialect: &'static Dialect) -> impl Iterator<Item = (Rtc, (c_int, c_int), PathBuf)> {
        system::compiler_paths(vendor).into_iter().filter_map(move |path| {
            let (rtc, mut version) =
                (Rtc { dialect, library: open(&path)?, builtins: None, version: String::new() }, (0, 0));
            // SAFETY: this is the function's type, and the out-pointers are to integers.
            unsafe { rtc.symbol::<Version>("Version").ok()?(&mut version.0, &mut version.1) };
            Some((Rtc { version: format!("{}.{}", version.0, version.1), ..rtc }, version, path))
        })
    }

    /// Those that NVRTC compiles for, such as 86.
    fn capabilities(&self) -> Result<Vec<c_int>> {
        let mut count = 0;
        // SAFETY: these are the functions' types, and the second writes as many integers as the first gave.
        unsafe {
            self.symbol::<Integers>("GetNumSupportedArchs")?(&mut count);
            let mut capabilities = vec![0; count as usize];
            self.symbol::<Integers>("GetSupportedArchs")?(capabilities.as_mut_ptr());
            Ok(capabilities)
        }
    }

    /// `hiprtcVersion` gives the interface's version, which is the same in every ROCm. The compiler knows its own.
    fn ask_release(&self) -> Result<String> {
        let probe = "#define TEXT(...) #__VA_ARGS__\n#define VALUE(...) TEXT(__VA_ARGS__)\n\
                     #pragma message(\"<\" VALUE(HIP_VERSION_MAJOR.HIP_VERSION_MINOR.HIP_VERSION_PATCH) \
                     \", clang \" __clang_version__ \">\")\n#error";
        let (_, log) = self.run("release", &Source { main: probe.into(), headers: Default::default() }, "gfx1030")?;
        let release = log.split_once("warning: <").and_then(|(_, rest)| rest.split_once('>'));
        let (release, _) = release
            .ok_or_else(|| Error::MissingLibrary(format!("hiprtc compiles nothing: {}", self.dialect.remedy)))?;
        Ok(release.split(" (").next().unwrap_or(release).trim().into())
    }

    /// # Safety
    /// `F` is the function's type.
    unsafe fn symbol<F: Copy>(&self, name: &str) -> Result<F> {
        let Dialect { name: library, prefix, .. } = self.dialect;
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.library.get::<F>(format!("{prefix}{name}").as_bytes()) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| Error::MissingLibrary(format!("this {library} has no {prefix}{name}: install it again")))
    }

    /// # Safety
    /// `program` is alive, and `what` is its code or `ProgramLog`.
    unsafe fn fetch(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: both pairs of functions have these types, and the second writes the size that the first gave.
        unsafe {
            self.symbol::<Size>(&format!("Get{what}Size"))?(program, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                self.symbol::<Fetch>(&format!("Get{what}"))?(program, bytes.as_mut_ptr());
            }
            Ok(bytes)
        }
    }

    /// The code, unless compiling failed, and the log.
    fn run(&self, name: &str, source: &Source, architecture: &str) -> Result<(Option<Vec<u8>>, String)> {
        let text = |text: &str| CString::new(text).expect("kernel source has no NUL");
        let target = format!("{}={architecture}", self.dialect.architecture_option);
        let options: Vec<_> = self.dialect.options.iter().copied().chain([&*target]).map(text).collect();
        let (paths, headers): (Vec<_>, Vec<_>) =
            source.headers.iter().map(|(path, header)| (text(path), text(header))).unzip();
        let [options, paths, headers] = [&options, &paths, &headers]
            .map(|strings| strings.iter().map(|string| string.as_ptr()).collect::<Vec<_>>());
        let (source, file, mut program) = (text(&source.main), text(name), null_mut());
        // SAFETY: these are the functions' types, every string outlives its call, and the program is destroyed once.
        let (code, log) = unsafe {
            let (create, compile) =
                (self.symbol::<Create>("CreateProgram")?, self.symbol::<Compile>("CompileProgram")?);
            let count = headers.len() as c_int;
            if create(&mut program, source.as_ptr(), file.as_ptr(), count, headers.as_ptr(), paths.as_ptr()) != 0 {
                return Err(Error::Device(format!("{} cannot start on {name}", self.name())));
            }
            let compiled = compile(program, options.len() as c_int, options.as_ptr()) == 0;
            let results = (compiled.then(|| self.fetch(program, self.dialect.code)), self.fetch(program, "ProgramLog"));
            self.symbol::<Destroy>("DestroyProgram")?(&mut program);
            results
        };
        Ok((code.transpose()?, String::from_utf8_lossy(&log?).replace('\0', "")))
    }
}

impl Compiler for Rtc {
    fn name(&self) -> String {
        format!("{} {}", self.dialect.name, self.version)
    }

    fn platform(&self) -> &'static str {
        self.dialect.platform
    }

    fn compile(&self, variant: &Variant, source: &Source, architecture: &str) -> Result<(Vec<u8>, String)> {
        let (code, log) = self.run("main.cu", source, architecture)?;
        let code = code.ok_or_else(|| {
            let errors: Vec<&str> =
                log.lines().filter(|line| line.contains("error") || line.contains("fatal")).take(3).collect();
            Error::Device(format!("{} cannot compile {variant} for {architecture}: {}", self.name(), errors.join("; ")))
        })?;
        Ok((code, log))
    }
}
