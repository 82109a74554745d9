//! Where each system keeps the vendors' libraries.

use std::path::PathBuf;

use super::Vendor;

/// File names, newest first.
fn compiler_names(vendor: Vendor) -> Vec<String> {
    match (vendor, cfg!(windows)) {
        (Vendor::Cuda, false) => vec!["libnvrtc.so.13".into(), "libnvrtc.so.12".into()],
        (Vendor::Cuda, true) => vec!["nvrtc64_130_0.dll".into(), "nvrtc64_120_0.dll".into()],
        (Vendor::Hip, false) => vec!["libhiprtc.so.7".into(), "libhiprtc.so.6".into()],
        (Vendor::Hip, true) => {
            let releases = [7, 6].into_iter().flat_map(|major| (0..10).rev().map(move |minor| (major, minor)));
            releases.map(|(major, minor)| format!("hiprtc{major:02}{minor:02}.dll")).collect()
        }
    }
}

pub fn nvrtc_builtins_name((major, minor): (i32, i32)) -> String {
    if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    }
}

/// In the order to try: under the toolkit's variables, on the library path, under `CONDA_PREFIX` and the usual prefix.
pub fn compiler_paths(vendor: Vendor) -> Vec<PathBuf> {
    let (variables, usual): (&[&str], _) = match vendor {
        Vendor::Cuda => (&["CUDA_PATH"], "/usr/local/cuda"),
        Vendor::Hip => (&["HIP_PATH", "ROCM_PATH"], "/opt/rocm"),
    };
    let under = |prefix: PathBuf| ["lib64", "lib", "bin", "bin/x64"].map(|folder| prefix.join(folder));
    let named = |names: &'static [&str]| names.iter().filter_map(std::env::var_os).map(PathBuf::from).flat_map(under);
    let folders = named(variables).chain([PathBuf::new()]).chain(named(&["CONDA_PREFIX"])).chain(under(usual.into()));
    let names = compiler_names(vendor);
    folders.flat_map(|folder| names.iter().map(move |name| folder.join(name))).collect()
}

/// Whether AMD's Windows driver, which brings HIP's runtime, is installed.
pub fn has_amd_windows_driver() -> bool {
    let Some(root) = std::env::var_os("SystemRoot").filter(|_| cfg!(windows)).map(PathBuf::from) else { return false };
    ["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"].iter().any(|name| root.join("System32").join(name).exists())
}
