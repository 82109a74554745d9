//! Vision encoders against what `transformers` computed in scripts/image_fixtures.py, and the files that they come in.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use strata_engine::images::{END_NAME, PAD_NAME, Reader, START_NAME, expand};
use strata_engine::load::{Model, own_encoder};
use strata_engine::synth::Synthesis;
use strata_kernels::network::TokenGrid;

use super::{TinyFolder, assert_refused, distance_from, fixture, load_with, logits, open, strata};

/// The checkpoint of the oracle's case, with a vocabulary of only the three tokens for images.
pub fn checkpoint(architecture: &str, parent: &Path) -> (PathBuf, Vec<u32>) {
    let tiny = TinyFolder::of(&format!("{architecture}-images"));
    let folder = tiny.save(parent);
    let added = [START_NAME, END_NAME, PAD_NAME].into_iter().zip(45..);
    let added = Vec::from_iter(added.map(|(name, id)| json!({"id": id, "content": name, "special": true})));
    let splitter = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": true});
    let tokenizer = json!({"model": {"vocab": {}, "merges": []}, "added_tokens": added, "pre_tokenizer": splitter});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.join("preprocessor_config.json"), fixture("preprocessor_config.json")).unwrap();
    (folder, tiny.tokens)
}

fn seeing(model: &Path, mmproj: &Path, backend: &str) -> anyhow::Result<Model> {
    load_with(&open(model)?, &["--backend", backend, "--image-max-tokens=16", "--mmproj", mmproj.to_str().unwrap()])
}

fn logits_with_images(model: &mut Model, tokens: Vec<u32>, chunks: &[usize]) -> Vec<Vec<f32>> {
    let (vision, names) = (model.vision().unwrap(), ["images/wide.png", "images/tall.png"]);
    let images = names.map(|name| Reader::new(vision.preprocessing).read(fixture(name).into()).unwrap());
    let (tokens, placed) = expand(tokens, vision.pad_token, images.into()).unwrap();
    model.place_images(0, placed).unwrap();
    logits(model, &tokens, chunks)
}

const ARCHITECTURES: [&str; 3] = ["qwen35", "qwen35moe", "qwen4exp"];

#[test]
fn the_reference_is_within_a_thousandth_of_the_logits_rms_and_the_cpu_of_a_nat() {
    for architecture in ARCHITECTURES {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, tokens) = checkpoint(architecture, scratch.path());
        let distance = |backend, chunks| {
            let ours = logits_with_images(&mut seeing(&folder, &folder, backend).unwrap(), tokens.clone(), chunks);
            distance_from(&format!("{architecture}-images"), 0, &ours)
        };
        // One chunk; then chunks that cut through both images, followed by decode steps beyond the indexer's budget.
        for chunks in [&[75][..], &[7, 2, 20, 6]] {
            let error = distance("reference", chunks).largest_relative_error;
            println!("{architecture}, chunks {chunks:?}: {error:.1e}");
            assert!(error < 1e-3, "{architecture}, chunks {chunks:?}: {error}");
        }
        assert!(distance("cpu", &[13, 27]).mean_kl < 1e-3, "{architecture}");
    }
}

#[test]
fn llama_cpps_file_and_our_own_conversion_encode_as_their_checkpoint_does() {
    let scratch = tempfile::tempdir().unwrap();
    let ((folder, _), converted) = (checkpoint("qwen4exp", scratch.path()), scratch.path().join("model.gguf"));
    let output =
        strata(&["convert", "--model", folder.to_str().unwrap(), "--output"]).arg(&converted).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let (ours, theirs) = (own_encoder(&open(&converted).unwrap()).unwrap(), scratch.path().join("theirs.gguf"));
    assert_eq!(
        (&ours, own_encoder(&open(&folder).unwrap())),
        (&scratch.path().join("mmproj-model.gguf"), Some(folder.clone()))
    );
    fs::write(&theirs, fixture("mmproj-qwen4exp.gguf")).unwrap();

    let patches = Vec::from_iter((0..24 * 192).map(|index: u32| (index * index % 251) as u8));
    let [wanted, ours, theirs] = [folder, ours, theirs].map(|mmproj| {
        seeing(&converted, &mmproj, "reference").unwrap().encode(TokenGrid { rows: 2, columns: 3 }, &patches).unwrap()
    });
    assert!(ours == wanted && theirs == wanted);
}

#[test]
fn another_models_encoder_is_refused_if_named_and_passed_over_if_it_only_lies_beside() {
    let scratch = tempfile::tempdir().unwrap();
    let write = |name: &str, synthesis: Synthesis| {
        synthesis.write(&scratch.path().join(name)).unwrap();
        scratch.path().join(name)
    };
    let with_encoder = |shape| Synthesis { mmproj: true, ..Synthesis::new(shape) };
    let (model, other) = (write("a.gguf", with_encoder("tiny-qwen35")), write("b.gguf", with_encoder("tiny-qwen4exp")));
    let (own, narrow) = (scratch.path().join("mmproj-b.gguf"), scratch.path().join("mmproj-narrow.gguf"));
    fs::write(&narrow, fixture("mmproj-qwen4exp.gguf")).unwrap();
    assert_eq!(own_encoder(&open(&other).unwrap()), Some(own.clone()));
    fs::remove_file(scratch.path().join("mmproj-a.gguf")).unwrap();
    assert_eq!(own_encoder(&open(&model).unwrap()), None);

    let wide = write(
        "e.gguf",
        Synthesis { layers: Some(1), vocabulary: Some(512), mix: Some("Q2_0".into()), ..Synthesis::new("qwen3.5-9b") },
    );
    assert_refused(
        seeing(&wide, &narrow, "cpu"),
        "mmproj-narrow.gguf",
        "it is another model's: its tokens have 64 values",
    );
    assert_refused(seeing(&model, &other, "cpu"), "b.gguf", "this is no vision encoder");
    assert_refused(
        seeing(&write("c.gguf", Synthesis::new("tiny-qwen3")), &own, "cpu"),
        "mmproj-b.gguf",
        "takes no images",
    );
    assert_refused(
        seeing(&write("d.gguf", Synthesis::new("tiny-qwen35")), &own, "cpu"),
        "mmproj-b.gguf",
        "has no token <|vision_start|>",
    );
}
