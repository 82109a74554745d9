//! A mapped file that is written to gives an error that names it. Windows lets no program write to one.
#![cfg(unix)]

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

use strata_engine::load::Model;
use strata_engine::models::convert::Conversion;
use strata_engine::synth::{self, Synthesis};
use strata_kernels::backend::{Chunk, Sampling};

use super::convert::write_shards;
use super::{TinyFolder, assert_refused, load, load_with, open};

/// Dated long ago, so that a write shows however coarse the file system's clock is.
fn backdate(path: &Path) -> File {
    let file = File::options().write(true).open(path).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    file
}

const CHANGES: [fn(&File, u64); 3] = [
    |file, _| file.set_len(0).unwrap(),
    |file, size| file.set_len(size / 2).unwrap(),
    |file, size| file.write_all_at(&[1, 2], size / 3).unwrap(),
];

fn answer(model: &mut Model) -> anyhow::Result<Vec<f32>> {
    model.map_all_pages()?;
    model.prompt(&Chunk::new(0, &[9, 40, 11]))?;
    model.head(2, &[Sampling::GREEDY])?;
    model.logits(0..1)
}

#[test]
fn a_change_to_any_mapped_file_stops_the_model_and_a_conversion() {
    for (change, backend) in CHANGES.into_iter().zip(["cpu", "reference", "cpu"]) {
        let scratch = tempfile::tempdir().unwrap();
        let shards = write_shards(&synth::tiny("qwen4exp").unwrap(), scratch.path(), "model");
        let folder = TinyFolder::of("granitemoe").save(scratch.path());
        let output = scratch.path().join("out.gguf");
        for (model, victim) in [(&shards[0], &shards[2]), (&folder, &folder.join("model.safetensors"))] {
            let (file, weights) = (backdate(victim), open(model).unwrap());
            let mut loaded = load(&weights, backend).unwrap();
            answer(&mut loaded).unwrap();
            change(&file, file.metadata().unwrap().len());
            let name = victim.to_str().unwrap();
            assert_refused(answer(&mut loaded), name, "was changed");
            assert_refused(load(&weights, backend), name, "was changed");
            assert_refused(Conversion::default().write(&weights, &output), name, "was changed");
            assert!(!output.exists());
        }
    }
}

#[test]
fn a_change_to_the_draft_block_stops_the_model() {
    let (weights, scratch) = (synth::tiny("qwen4exp").unwrap(), tempfile::tempdir().unwrap());
    let path = scratch.path().join("mtp.gguf");
    Synthesis { mtp: true, ..Synthesis::new("tiny-qwen4exp") }.write(&path).unwrap();
    let mut model = load_with(&weights, &["--backend=cpu", "--mtp", path.to_str().unwrap()]).unwrap();
    answer(&mut model).unwrap();
    backdate(&path).set_len(0).unwrap();
    assert_refused(answer(&mut model), "mtp.gguf", "was changed");
}

#[test]
fn a_copy_that_keeps_the_size_and_the_date_is_noticed() {
    let scratch = tempfile::tempdir().unwrap();
    let [path, other] = ["model.gguf", "other.gguf"].map(|name| scratch.path().join(name));
    Synthesis::new("tiny-llama").write(&path).unwrap();
    backdate(&path);
    Synthesis { seed: 2, ..Synthesis::new("tiny-llama") }.write(&other).unwrap();
    let watch = open(&path).unwrap().watch();
    fs::copy(&other, &path).unwrap();
    backdate(&path);
    assert_refused(watch.check(), "model.gguf", "was changed");
}

#[test]
fn what_leaves_the_bytes_alone_does_no_harm() {
    let scratch = tempfile::tempdir().unwrap();
    let [path, link, moved] = ["model.gguf", "link.gguf", "moved.gguf"].map(|name| scratch.path().join(name));
    Synthesis::new("tiny-llama").write(&path).unwrap();
    let mut model = load(&open(&path).unwrap(), "cpu").unwrap();
    let expected = answer(&mut model).unwrap();
    let steps: [&dyn Fn(); 5] = [
        &|| fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap(),
        &|| fs::hard_link(&path, &link).unwrap(),
        &|| fs::rename(&link, &moved).unwrap(),
        &|| assert!(Synthesis { seed: 2, ..Synthesis::new("tiny-llama") }.write(&path).is_ok()),
        &|| fs::remove_file(&moved).unwrap(),
    ];
    for step in steps {
        step();
        assert!(answer(&mut model).unwrap() == expected);
    }
}
