//! Reading, writing and running model files.

mod bad_files;
mod changed_files;
mod convert;
mod draft_block;
mod hub;
mod images;
mod oracle;
mod outputs;
mod synth;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use strata_engine::load::Model;
use strata_engine::load::forced::{Distance, Forcing, Tally};
use strata_engine::load::{open_device, open_weights};
use strata_engine::settings::Settings;
use strata_engine::weights::Weights;
use strata_kernels::backend::PrefillPath;

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/oracle").join(name)).unwrap()
}

fn strata(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_strata"));
    command.args(arguments);
    command
}

fn open(path: &Path) -> anyhow::Result<Weights> {
    open_weights(path.to_str().unwrap())
}

fn load(weights: &Weights, backend: &str) -> anyhow::Result<Model> {
    load_with(weights, &["--backend", backend])
}

fn load_with(weights: &Weights, flags: &[&str]) -> anyhow::Result<Model> {
    let settings = Settings::parse(&[flags, &["--max-context=256", "--threads=2", "--cache-mib=0"]].concat())?;
    Model::load(weights, &*open_device(&settings)?, &settings, 1)
}

/// The logits of every position. Tokens after the `chunks` are decoded.
fn logits(model: &mut Model, tokens: &[u32], chunks: &[usize]) -> Vec<Vec<f32>> {
    let mut rows = Vec::new();
    let forcing = Forcing { tokens, chunks, prefill_path: PrefillPath::default(), scored: 0..tokens.len() };
    let keep = |_, row: &[f32]| {
        rows.push(row.to_vec());
        Ok(())
    };
    forcing.run(model, keep).unwrap();
    rows
}

/// From the oracle's stored logits, less their first rows.
fn distance_from(case: &str, skipped: usize, ours: &[Vec<f32>]) -> Distance {
    let theirs: Vec<f32> =
        fixture(&format!("{case}.f32")).as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let (theirs, mut tally) = (theirs.chunks(ours[0].len()).skip(skipped), Tally::default());
    assert_eq!(theirs.len(), ours.len());
    ours.iter().zip(theirs).for_each(|(ours, theirs)| tally.add(ours, Some(theirs), 0));
    tally.scores().distance.unwrap()
}

/// The error is one line that names `file` and has `cause` in it.
#[track_caller]
fn assert_refused<T>(outcome: anyhow::Result<T>, file: &str, cause: &str) {
    let line = format!("{:#}", outcome.err().unwrap_or_else(|| panic!("{file} was accepted, in spite of: {cause}")));
    assert!(line.contains(file) && line.contains(cause) && !line.contains('\n'), "{line}");
}

/// A tiny random folder of safetensors, as scripts/oracle_fixtures.py describes it.
#[derive(Deserialize)]
struct TinyFolder {
    config: serde_json::Value,
    tokens: Vec<u32>,
    tensors: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Entry {
    Integers { shape: Vec<usize>, integers: Vec<i64> },
    Random { shape: Vec<usize>, centre: f32, spread: f32 },
}

impl TinyFolder {
    fn of(architecture: &str) -> TinyFolder {
        serde_json::from_slice(&fixture(&format!("{architecture}.json"))).unwrap()
    }

    fn safetensors(&self) -> Vec<u8> {
        let contents = self.tensors.iter().map(|(name, entry)| match entry {
            Entry::Integers { shape, integers } => (name, Dtype::I64, shape, bytemuck::cast_slice(integers).to_vec()),
            Entry::Random { shape, centre, spread } => {
                let values = uniform(name).take(shape.iter().product()).map(|value| centre + spread * value);
                (name, Dtype::F32, shape, bytemuck::cast_slice(&values.collect::<Vec<f32>>()).to_vec())
            }
        });
        let contents: Vec<_> = contents.collect();
        let views = contents
            .iter()
            .map(|(name, kind, shape, bytes)| (name, TensorView::new(*kind, shape.to_vec(), bytes).unwrap()));
        safetensors::serialize(views, None).unwrap()
    }

    /// Returns the folder that it makes inside `parent`.
    fn save(&self, parent: &Path) -> PathBuf {
        let folder = parent.join("checkpoint");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
        fs::write(folder.join("model.safetensors"), self.safetensors()).unwrap();
        folder
    }
}

/// The script's values in -1..1: SplitMix64's scrambler, seeded by the name's Adler-32 checksum.
fn uniform(name: &str) -> impl Iterator<Item = f32> + use<> {
    let sums =
        |(low, high): (u64, u64), byte| ((low + u64::from(byte)) % 65521, (high + low + u64::from(byte)) % 65521);
    let (low, high) = name.bytes().fold((1, 0), sums);
    ((high << 16 | low) << 32..).map(|index: u64| {
        let mut bits = index.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        (bits >> 40) as f32 / (1 << 23) as f32 - 1.0
    })
}
