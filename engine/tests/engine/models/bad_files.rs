//! A bad file gets one line that names it and the cause.

use std::fs;
use std::path::Path;

use strata_engine::load::Model;
use strata_engine::models::convert::Conversion;
use strata_engine::synth;
use strata_engine::weights::{Metadata, Recipe, Weights, gguf};

use super::convert::{copies, write_shards};
use super::{TinyFolder, assert_refused, load, open};

fn open_and_load(path: &Path) -> anyhow::Result<Model> {
    load(&open(path)?, "cpu")
}

/// A model without a tokenizer, so that its header is short.
fn small_model(architecture: &str, scratch: &Path) -> Weights {
    open(&TinyFolder::of(architecture).save(scratch)).unwrap()
}

fn small_file(architecture: &str, scratch: &Path) -> Vec<u8> {
    let path = scratch.join("good.gguf");
    Conversion::default().write(&small_model(architecture, scratch), &path).unwrap();
    fs::read(path).unwrap()
}

#[test]
fn damaged_bytes_are_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let good = small_file("llama", scratch.path());
    let patched = |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    let name = b"blk.0.attn_q.weight";
    let dims = good.windows(name.len()).position(|window| window == name).unwrap() + name.len() + 4;
    let cases = [
        (Vec::new(), "it is empty"),
        ("\n<!DOCTYPE html><html>".into(), "web page"),
        ("version https://git-lfs.github.com/spec/v1".into(), "Git LFS pointer"),
        (good[..100].to_vec(), "cut off inside its header"),
        (good[..good.len() - 1].to_vec(), "cut off"),
        (patched(4, &[9]), "version 9"),
        (patched(8, &[0xFF; 8]), "claims 18446744073709551615 tensors"),
        (patched(16, &(1u64 << 40).to_le_bytes()), "claims 1099511627776 keys"),
        (patched(24, &(1u64 << 62).to_le_bytes()), "bytes in a string"),
        (patched(dims, &[0x7F; 16]), "claims the shape"),
        (patched(dims + 16, &[77]), "attn_q.weight has the unknown tensor type 77"),
        (patched(dims + 16, &[42]), "attn_q.weight takes 2304 bytes as Q2_0, but the offsets give it 32768"),
    ];
    let path = scratch.path().join("bad.gguf");
    for (bytes, cause) in cases {
        fs::write(&path, bytes).unwrap();
        assert_refused(open(&path), "bad.gguf", cause);
    }
    assert_refused(open(&scratch.path().join("absent.gguf")), "absent.gguf", "give a GGUF file");
}

#[test]
fn no_change_to_a_header_makes_loading_panic() {
    let scratch = tempfile::tempdir().unwrap();
    let (good, path) = (small_file("qwen4exp", scratch.path()), scratch.path().join("bad.gguf"));
    fs::write(&path, &good).unwrap();
    let mut file = fs::File::options().write(true).open(&path).unwrap();
    let (mut rng, mut refused) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..1500 {
        // The keys and the first tensors.
        let mut header = good[..3000].to_vec();
        header[rng.usize(..3000)] = [0, 1, 0x80, 0xFF, rng.u8(..)][rng.usize(..5)];
        std::io::Seek::rewind(&mut file).unwrap();
        std::io::Write::write_all(&mut file, &header).unwrap();
        if let Err(error) = open_and_load(&path) {
            assert_refused::<()>(Err(error), "bad.gguf", "");
            refused += 1;
        }
    }
    assert!(refused > 500, "{refused}");
}

#[test]
fn wrong_keys_and_tensors_are_refused() {
    type Change = fn(&mut Metadata, &mut Vec<Recipe>);
    let cases: [(Change, &str); 10] = [
        (|keys, _| keys.set("general.architecture", "mamba"), "unknown architecture \"mamba\""),
        (|keys, _| keys.set("general.architecture", "clip"), "vision projector"),
        (|keys, _| keys.retain(|key, _| key != "qwen4exp.ssm.state_size"), "qwen4exp.ssm.state_size is missing"),
        (|keys, _| keys.set("qwen4exp.block_count", u32::MAX), "block_count is 4294967295"),
        (|keys, _| keys.set("qwen4exp.embedding_length", "wide"), "embedding_length is not an unsigned integer"),
        (|keys, _| keys.set("qwen4exp.ple.head_offsets", vec![u64::MAX; 16]), "the n-gram heads need"),
        (|keys, _| keys.set("qwen4exp.expert_count", 7u32), "has the shape [64, 6]"),
        (|_, tensors| tensors.retain(|tensor| tensor.name != "blk.2.ssm_a"), "blk.2.ssm_a is missing"),
        (
            |_, tensors| {
                tensors.iter_mut().filter(|t| t.name == "output.weight").for_each(|t| t.name = "output.bias".into())
            },
            "output.bias is unknown",
        ),
        (
            |_, tensors| {
                tensors.truncate(1);
                tensors[0].name = "blk.48.nextn.eh_proj.weight".into();
            },
            "MTP file",
        ),
    ];
    let scratch = tempfile::tempdir().unwrap();
    let (good, path) = (small_model("qwen4exp", scratch.path()), scratch.path().join("bad.gguf"));
    for (change, cause) in cases {
        let (mut metadata, mut tensors) = (good.metadata().clone(), copies(good.tensors()));
        change(&mut metadata, &mut tensors);
        gguf::write(&path, &metadata, &tensors).unwrap();
        assert_refused(open_and_load(&path), "bad.gguf", cause);
    }
}

#[test]
fn broken_sets_of_shards_are_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let ours = write_shards(&synth::tiny("qwen3").unwrap(), scratch.path(), "ours");
    let theirs = write_shards(&synth::tiny("llama").unwrap(), scratch.path(), "theirs");
    fs::rename(&ours[2], scratch.path().join("renamed.gguf")).unwrap();
    assert_refused(open(&ours[1]), "ours-00003-of-00003.gguf", "shard 3 of 3 is missing");
    assert_refused(open(&scratch.path().join("renamed.gguf")), "renamed.gguf", "must end in -00003-of-00003.gguf");
    fs::copy(&theirs[2], &ours[2]).unwrap();
    assert_refused(open(&ours[0]), "ours-00003-of-00003.gguf", "different models");
    assert_refused(open(scratch.path()), "theirs-00001-of-00003.gguf", "several models");
}

#[test]
fn broken_folders_are_refused() {
    let scratch = tempfile::tempdir().unwrap();
    assert_refused(open(scratch.path()), &scratch.path().display().to_string(), "no .safetensors or .gguf");
    for (key, value, file, cause) in [
        ("model_type", "gpt2".into(), "config.json", "unknown architecture \"gpt2\""),
        ("hidden_size", serde_json::Value::Null, "config.json", "hidden_size is missing"),
        ("attention_bias", true.into(), "config.json", "attention_bias is true"),
        ("num_hidden_layers", 1.into(), "checkpoint", "has no place in the model"),
        ("num_attention_heads", 8.into(), "checkpoint", "128 rows, but config.json calls for 256"),
    ] {
        let mut tiny = TinyFolder::of("llama");
        tiny.config[key] = value;
        assert_refused(open(&tiny.save(scratch.path())), file, cause);
    }
    let tiny = TinyFolder::of("llama");
    let folder = tiny.save(scratch.path());
    fs::write(folder.join("model.safetensors"), &tiny.safetensors()[..50_000]).unwrap();
    assert_refused(open(&folder), "model.safetensors", "cut off");
    fs::write(folder.join("model.safetensors.index.json"), r#"{"weight_map": {"norm": "part-2.safetensors"}}"#)
        .unwrap();
    assert_refused(open(&folder), "part-2.safetensors", "missing");
}

#[test]
fn a_folder_with_another_architectures_tensors_is_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let mut qwen3 = TinyFolder::of("qwen3");
    qwen3.config["model_type"] = "llama".into();
    assert_refused(open(&qwen3.save(scratch.path())), "checkpoint", "self_attn.k_norm.weight\" has no place");
}

/// A limit on the size of files stands in for a full disk.
#[cfg(unix)]
#[test]
fn a_failed_write_keeps_the_old_file_and_leaves_no_other() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("model.gguf");
    fs::write(&path, "old").unwrap();
    let script = r#"trap "" XFSZ; ulimit -f 1000; exec "$0" synth --model tiny-llama --output "$1""#;
    let done = std::process::Command::new("sh")
        .args(["-c", script, env!("CARGO_BIN_EXE_strata")])
        .arg(&path)
        .output()
        .unwrap();
    let message = String::from_utf8(done.stderr).unwrap();
    assert!(
        message.lines().count() == 1 && message.contains("cannot write") && message.contains("model.gguf"),
        "{message}"
    );
    assert_eq!(done.status.code(), Some(1));
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(scratch.path()).unwrap().count()), (b"old".into(), 1));
}
