//! Conversion, merged spellings and shards change no logit.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use strata_engine::models::Architecture;
use strata_engine::models::convert::Conversion;
use strata_engine::synth;
use strata_engine::weights::{Recipe, Tensor, Weights, gguf};
use strata_kernels::quant::Format;

use super::{TinyFolder, assert_refused, load, logits, open};

fn outputs(weights: &Weights) -> Vec<Vec<f32>> {
    logits(&mut load(weights, "reference").unwrap(), &[9, 40, 11, 7, 23, 31], &[4])
}

pub fn copies<'a>(tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>) -> Vec<Recipe> {
    tensors.into_iter().map(|(name, tensor)| Recipe::recode(name.into(), tensor.clone(), tensor.format)).collect()
}

/// Three shards, of which the first has only the metadata, as in some published sets.
pub fn write_shards(weights: &Weights, folder: &Path, stem: &str) -> Vec<PathBuf> {
    let tensors: Vec<_> = weights.tensors().collect();
    let (second, third) = tensors.split_at(tensors.len() / 2);
    let write = |(number, part): (u16, &[(&str, &Tensor)])| {
        let mut metadata = if number == 0 { weights.metadata().clone() } else { Default::default() };
        metadata.set("split.no", number);
        metadata.set("split.count", 3u16);
        metadata.set("split.tensors.count", tensors.len() as i32);
        let path = folder.join(format!("{stem}-{:05}-of-00003.gguf", number + 1));
        gguf::write(&path, &metadata, &copies(part.iter().copied())).unwrap();
        path
    };
    (0..).zip([&[], second, third]).map(write).collect()
}

#[test]
fn a_converted_file_equals_its_folder() {
    for architecture in Architecture::names() {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, file) =
            (open(&TinyFolder::of(architecture).save(scratch.path())).unwrap(), scratch.path().join("out.gguf"));
        Conversion { format: Some(Format::F32), layers: None }.write(&folder, &file).unwrap();
        assert!(outputs(&open(&file).unwrap()) == outputs(&folder), "{architecture}");
    }
}

#[test]
fn quantizing_leaves_what_chooses_in_floats() {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, file) =
        (open(&TinyFolder::of("qwen4exp").save(scratch.path())).unwrap(), scratch.path().join("out.gguf"));
    Conversion { format: Some(Format::Q4_0), layers: None }.write(&folder, &file).unwrap();
    let converted = open(&file).unwrap();
    let names = ["blk.0.ffn_up_exps", "output", "blk.0.ffn_gate_inp", "blk.3.indexer.q_proj", "per_layer_token_embd"];
    let formats = names.map(|name| converted.tensor(&format!("{name}.weight")).unwrap().format);
    assert_eq!(formats, [Format::Q4_0, Format::Q8_0, Format::F32, Format::F32, Format::F16]);
    assert!(outputs(&converted).concat().iter().all(|logit| logit.is_finite()));
}

#[test]
fn a_file_that_another_tool_quantized_again_is_named_by_what_it_holds() {
    let scratch = tempfile::tempdir().unwrap();
    let [ours, theirs] = ["ours.gguf", "theirs.gguf"].map(|name| scratch.path().join(name));
    Conversion { format: Some(Format::Q4_0), layers: None }.write(&synth::tiny("llama").unwrap(), &ours).unwrap();
    let ours = open(&ours).unwrap();
    let mut metadata = ours.metadata().clone();
    metadata.set("general.file_type", 1u32);
    let recode = |(name, tensor): (&str, &Tensor)| {
        Recipe::recode(
            name.into(),
            tensor.clone(),
            if tensor.format.is_quantized() { Format::F16 } else { tensor.format },
        )
    };
    gguf::write(&theirs, &metadata, &ours.tensors().map(recode).collect::<Vec<_>>()).unwrap();
    assert_eq!([ours.quantization(), open(&theirs).unwrap().quantization()], ["Q4_0", "F16"]);
}

#[test]
fn the_first_layers_make_a_model_of_their_own() {
    let (whole, scratch) = (synth::tiny("qwen4exp").unwrap(), tempfile::tempdir().unwrap());
    let file = scratch.path().join("out.gguf");
    for layers in [1, 2] {
        Conversion { format: None, layers: Some(layers) }.write(&whole, &file).unwrap();
        let facts = load(&open(&file).unwrap(), "reference").unwrap().facts().clone();
        assert_eq!((facts.layers, facts.ngram_table_bytes > 0), (layers, layers == 2));
    }
    assert_refused(
        Conversion { format: None, layers: Some(5) }.write(&whole, &file),
        "tiny-qwen4exp",
        "from 1 to the model's 4",
    );
    assert_refused(Conversion::default().write(&open(&file).unwrap(), &file), "out.gguf", "choose another output");
}

#[test]
fn merged_tensors_equal_their_parts() {
    let merges: [(&str, &[&str]); 5] = [
        ("hc_attn_down_inject", &["hc_attn_down", "hc_attn_inject"]),
        ("hc_ffn_down_inject", &["hc_ffn_down", "hc_ffn_inject"]),
        ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
        ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
        ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ];
    let scratch = tempfile::tempdir().unwrap();
    let apart = open(&TinyFolder::of("qwen4exp").save(scratch.path())).unwrap();
    let mut tensors: std::collections::BTreeMap<_, _> =
        apart.tensors().map(|(name, tensor)| (name.to_owned(), tensor.clone())).collect();
    for (layer, (merged, parts)) in (0..4).flat_map(|layer| merges.map(|merge| (layer, merge))) {
        let parts: Vec<_> =
            parts.iter().filter_map(|part| tensors.remove(&format!("blk.{layer}.{part}.weight"))).collect();
        if !parts.is_empty() {
            tensors.insert(format!("blk.{layer}.{merged}.weight"), Tensor::join(&parts));
        }
    }
    assert_eq!(apart.tensors().count() - tensors.len(), 4 * 2 + 3 * 2 + 2);
    let file = scratch.path().join("merged.gguf");
    gguf::write(&file, apart.metadata(), &copies(tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))))
        .unwrap();
    assert!(outputs(&open(&file).unwrap()) == outputs(&apart));
}

#[test]
fn any_shard_or_their_folder_opens_the_set() {
    let (whole, scratch) = (synth::tiny("qwen4exp").unwrap(), tempfile::tempdir().unwrap());
    let expected = outputs(&whole);
    for path in write_shards(&whole, scratch.path(), "model").into_iter().chain([scratch.path().into()]) {
        let set = open(&path).unwrap();
        assert!(set.name() == "model" && outputs(&set) == expected, "{}", path.display());
    }
}

#[test]
fn a_folder_saved_on_windows_gives_its_tokenizer_and_template() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = TinyFolder::of("llama").save(scratch.path());
    let tokenizer = json!({
        "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": 3, "content": "<end>", "special": true}, {"id": 4, "content": "<think>"}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    });
    let save = |name: &str, text: String| fs::write(folder.join(name), format!("\u{feff}{text}")).unwrap();
    save("tokenizer.json", tokenizer.to_string());
    save("tokenizer_config.json", json!({"eos_token": {"content": "<end>"}, "chat_template": "older"}).to_string());
    save("generation_config.json", json!({"eos_token_id": [3, 1]}).to_string());
    save("chat_template.jinja", "one\r\ntwo".into());

    let weights = open(&folder.join("model.safetensors")).unwrap();
    let metadata = weights.metadata();
    assert_eq!(
        metadata.require::<&[String]>("tokenizer.ggml.tokens").unwrap()[2..6],
        ["ab", "<end>", "<think>", "[PAD5]"]
    );
    assert_eq!(metadata.require::<Vec<i32>>("tokenizer.ggml.token_type").unwrap()[2..6], [1, 3, 4, 5]);
    assert_eq!(metadata.require::<&[String]>("tokenizer.ggml.merges").unwrap(), ["a b"]);
    assert_eq!(
        ["eos", "eot"].map(|role| metadata.require::<u32>(&format!("tokenizer.ggml.{role}_token_id")).unwrap()),
        [3, 1]
    );
    assert_eq!(metadata.require::<&str>("tokenizer.chat_template").unwrap(), "one\ntwo");

    save("tokenizer.json", json!({"model": tokenizer["model"], "pre_tokenizer": {"type": "Whitespace"}}).to_string());
    assert_refused(open(&folder), "tokenizer.json", "unknown pre-tokenizer");
}
