//! Where each system keeps the vendors' libraries.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Vendor;

/// File names in a folder, newest first. An empty folder stands for the library path.
fn compiler_names(vendor: Vendor, folder: &Path) -> Vec<String> {
    match (vendor, cfg!(windows)) {
        (Vendor::Cuda, false) => vec!["libnvrtc.so.13".into(), "libnvrtc.so.12".into()],
        (Vendor::Cuda, true) => vec!["nvrtc64_130_0.dll".into(), "nvrtc64_120_0.dll".into()],
        (Vendor::Hip, false) => vec!["libhiprtc.so.7".into(), "libhiprtc.so.6".into()],
        (Vendor::Hip, true) => {
            let files = folder.read_dir().into_iter().flatten().flatten();
            hiprtc_dlls(files.map(|file| file.file_name().to_string_lossy().into_owned()))
        }
    }
}

/// Two digits give the major version, and the rest the minor, with or without a leading zero.
fn hiprtc_dlls(names: impl Iterator<Item = String>) -> Vec<String> {
    let with_version = |name: String| {
        let (major, minor) = name.strip_prefix("hiprtc")?.strip_suffix(".dll")?.split_at_checked(2)?;
        Some((Reverse((major.parse::<u32>().ok()?, minor.parse::<u32>().ok()?)), name))
    };
    BTreeSet::from_iter(names.filter_map(with_version)).into_iter().map(|(_, name)| name).collect()
}

/// `STRATA_CACHE` replaces the system's folder for caches, as it does for models.
pub fn cache_folder() -> Option<PathBuf> {
    let named = std::env::var_os("STRATA_CACHE").filter(|folder| !folder.to_string_lossy().trim().is_empty());
    named.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("strata")))
}

/// Where a downloaded NVRTC's libraries lie.
pub fn nvrtc_folder(major: i32) -> Option<PathBuf> {
    Some(cache_folder()?.join(format!("nvrtc-{major}")))
}

pub fn nvrtc_builtins_name((major, minor): (i32, i32)) -> String {
    if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    }
}

/// In the order to try: under the toolkit's variables, on the library path, under `CONDA_PREFIX` and the usual prefix, and
/// among the downloads.
pub fn compiler_paths(vendor: Vendor) -> Vec<PathBuf> {
    let (variables, usual): (&[&str], _) = match vendor {
        Vendor::Cuda => (&["CUDA_PATH"], "/usr/local/cuda"),
        Vendor::Hip => (&["HIP_PATH", "ROCM_PATH"], "/opt/rocm"),
    };
    let under = |prefix: PathBuf| ["lib64", "lib", "bin", "bin/x64"].map(|folder| prefix.join(folder));
    let named = |names: &'static [&str]| names.iter().filter_map(std::env::var_os).map(PathBuf::from).flat_map(under);
    let mut library_path = vec![PathBuf::new()];
    if cfg!(windows) {
        library_path.extend(std::env::var_os("PATH").iter().flat_map(std::env::split_paths));
    }
    let installed = named(variables).chain(library_path).chain(named(&["CONDA_PREFIX"])).chain(under(usual.into()));
    let folders = installed.chain([13, 12].into_iter().filter_map(nvrtc_folder));
    folders.flat_map(|folder| compiler_names(vendor, &folder).into_iter().map(move |name| folder.join(name))).collect()
}

/// Whether cards are behind Windows' driver model, which holds launches back and limits pinned RAM. They are in WSL 2 too.
pub fn has_windows_driver() -> bool {
    cfg!(windows) || Path::new("/dev/dxg").exists()
}

/// Whether AMD's Windows driver, which brings HIP's runtime, is installed.
pub fn has_amd_windows_driver() -> bool {
    let Some(root) = std::env::var_os("SystemRoot").filter(|_| cfg!(windows)).map(PathBuf::from) else { return false };
    ["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"].iter().any(|name| root.join("System32").join(name).exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hiprtc_is_found_under_any_of_its_names_and_the_newest_comes_first() {
        let names =
            ["hiprtc0604.dll", "hiprtc07013.dll", "hiprtc-builtins0716.dll", "hiprtc0716.dll", "hiprtc0702.dll"];
        assert_eq!(hiprtc_dlls(names.map(String::from).into_iter()), [3, 1, 4, 0].map(|index| names[index]));
    }
}
