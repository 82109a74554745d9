//! What the disk cache's files are called. A name is a hash of all that decides the file's bytes, so no index is kept.

use std::fmt;

use sha2::{Digest, Sha256};
use strata_kernels::backend::{Description, Limits, PAGE_TOKENS};

use super::file::FORMAT;
use crate::load::Model;
use crate::settings::Settings;
use crate::weights::{Stamp, Weights};

pub(super) type Key = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// A whole KV page.
    Page,
    /// Where a conversation can go on: the begun page, if any, and the recurrent state, if the model has one.
    Turn,
    /// The same, for a start that other conversations are likely to have too.
    Fork,
}

impl Kind {
    fn extension(self) -> &'static str {
        match self {
            Kind::Page => "page",
            Kind::Turn => "turn",
            Kind::Fork => "fork",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Name {
    pub key: Key,
    /// The file's contents end after this many tokens.
    pub position: usize,
    pub kind: Kind,
}

impl Name {
    /// `None` for a file that is not the cache's.
    pub fn parse(text: &str) -> Option<Self> {
        let (digits, rest) = text.split_once('-')?;
        let (position, extension) = rest.split_once('.')?;
        let byte = |index: usize| u8::from_str_radix(digits.get(2 * index..2 * index + 2)?, 16).ok();
        let key = (0..size_of::<Key>()).map(byte).collect::<Option<Vec<u8>>>()?.try_into().ok()?;
        let kind = [Kind::Page, Kind::Turn, Kind::Fork].into_iter().find(|kind| kind.extension() == extension)?;
        Some(Self { key, position: position.parse().ok()?, kind })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.key.iter().try_for_each(|byte| write!(out, "{byte:02x}"))?;
        write!(out, "-{}.{}", self.position, self.kind.extension())
    }
}

/// The names of one conversation's files.
pub(super) struct Names<'a> {
    tokens: &'a [u32],
    /// The key after each count of whole pages, from none on.
    page_keys: Vec<Key>,
}

impl<'a> Names<'a> {
    pub fn new(root: Key, tokens: &'a [u32]) -> Self {
        let mut page_keys = vec![root];
        for page in tokens.chunks_exact(PAGE_TOKENS) {
            page_keys.push(extend(&page_keys[page_keys.len() - 1], page));
        }
        Self { tokens, page_keys }
    }

    pub fn page(&self, index: usize) -> Name {
        Name { key: self.page_keys[index + 1], position: (index + 1) * PAGE_TOKENS, kind: Kind::Page }
    }

    /// The whole pages up to `position`.
    pub fn pages(&self, position: usize) -> impl Iterator<Item = Name> {
        (0..position / PAGE_TOKENS).map(|index| self.page(index))
    }

    pub fn restart(&self, position: usize, kind: Kind) -> Name {
        let pages = position / PAGE_TOKENS;
        Name { key: extend(&self.page_keys[pages], &self.tokens[pages * PAGE_TOKENS..position]), position, kind }
    }

    /// Whether `name` is a turn or a fork of this conversation.
    pub fn has_restart(&self, name: &Name) -> bool {
        name.kind != Kind::Page && name.position <= self.tokens.len() && *name == self.restart(name.position, name.kind)
    }
}

fn extend(key: &Key, tokens: &[u32]) -> Key {
    Sha256::new().chain_update(key).chain_update(bytemuck::cast_slice::<u32, u8>(tokens)).finalize().into()
}

/// The key of the empty conversation: the format, the release, the model, and how the device lays its memory out.
pub(super) fn root_key(weights: &Weights, model: &Model, settings: &Settings) -> Key {
    // Builds that no commit tells apart are told apart by their program's file.
    let is_named = !["unknown", "dirty"].iter().any(|sign| env!("STRATA_COMMIT").ends_with(sign));
    let program = std::env::current_exe().and_then(std::fs::metadata).ok().filter(|_| !is_named);
    let build = (FORMAT, crate::VERSION, program.as_ref().map(Stamp::of));
    // A folder of safetensors has its configuration outside the files of its weights.
    let configuration = Vec::from_iter(weights.metadata().iter().filter(|(key, _)| !key.starts_with("tokenizer.")));
    let Limits { kv, offload, .. } = model.limits();
    let of_slice = |(device, operations): &(Description, usize)| {
        format!("{:?}", (device.backend, &device.kernels, &device.architecture, device.prompt_activations, operations))
    };
    let layout = (Vec::from_iter(model.slices().iter().map(of_slice)), kv, offload.is_some());
    let rounding = (weights.quantization(), settings.hyper_connections, model.vision().map(|it| it.preprocessing));
    let files = model.watch().stamps();
    Sha256::digest(format!("{build:?} {files:?} {configuration:?} {layout:?} {rounding:?}")).into()
}
