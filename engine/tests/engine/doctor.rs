//! `strata doctor` on a made-up NVIDIA driver.

use std::path::Path;
use std::process::Command;

#[test]
fn every_card_is_listed_with_what_keeps_it_from_use() {
    let folder = tempfile::tempdir().unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/three_cards.c");
    let library = folder.path().join("libcuda.so");
    assert!(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([library, source]).status().unwrap().success());
    let inherited = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let output = Command::new(env!("CARGO_BIN_EXE_strata"))
        .args(["doctor", "--backend", "cuda", "--gpu", "3"])
        .env("LD_LIBRARY_PATH", format!("{}:{inherited}", folder.path().display()))
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let [new, old, busy] = stdout.lines().filter(|line| line.starts_with("--backend cuda")).collect::<Vec<_>>()[..]
    else {
        panic!("{stdout}{stderr}")
    };
    // What follows depends on whether this machine has NVRTC 12. No other will do for this driver.
    assert!(new.ends_with("; matrix tier") || new.contains("install NVRTC 12.9"), "{new}");
    assert!(new.starts_with("--backend cuda --gpu 0: Card 0 (sm_89), 11000 of 12288 MiB free, CUDA 12.8; "), "{new}");
    assert!(old.contains("--gpu 1: Card 1 (sm_52)") && old.contains("; unusable: sm_52 is too old"), "{old}");
    assert!(busy.contains("--gpu 2: unusable: ") && busy.contains("CUDA_ERROR_DEVICE_UNAVAILABLE"), "{busy}");
    assert!(!output.status.success() && stderr.contains("there is no CUDA card 3"), "{stderr}");
}
