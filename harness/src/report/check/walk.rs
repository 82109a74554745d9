//! Reads a whole folder, within limits and without following a link. Its `.resume/` is left unread.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Findings, Texts};
use crate::files;
use crate::seal::PRIVATE_FOLDER;

const MOST_FILES: usize = 1000;
const MOST_BYTES: u64 = 1 << 30;

pub fn read(folder: &Path, findings: &mut Findings) -> Result<Texts> {
    // Without a closing slash, which would make the system follow a link.
    let folder = folder.components().as_path();
    let metadata = folder.symlink_metadata().with_context(|| folder.display().to_string())?;
    ensure!(!metadata.is_symlink(), "this is a link, and links are not followed");
    ensure!(metadata.is_dir(), "this is not a folder");

    let (mut texts, mut seen, mut bytes) = (Texts::new(), 0, 0);
    let mut waiting = vec![String::new()];
    while let Some(prefix) = waiting.pop() {
        for name in files::names(&folder.join(&prefix))? {
            let name = format!("{prefix}{name}");
            let metadata = folder.join(&name).symlink_metadata().with_context(|| name.clone())?;
            seen += 1;
            ensure!(seen <= MOST_FILES, "the folder has more than the limit of {MOST_FILES} files");
            let limit = if name.ends_with(".json") || name.ends_with(".md") {
                files::MAX_PAGE_BYTES
            } else {
                files::MAX_FILE_BYTES
            };
            if name == PRIVATE_FOLDER {
                continue;
            } else if metadata.is_dir() {
                waiting.push(name + "/");
            } else if !metadata.is_file() {
                findings.fault(format!("{name}: a link or a special file, which was not read"));
            } else if metadata.len() > limit {
                findings.fault(format!("{name}: larger than the limit of {} MiB, and not read", limit >> 20));
            } else {
                bytes += metadata.len();
                ensure!(bytes <= MOST_BYTES, "the folder is larger than the limit of {} GiB", MOST_BYTES >> 30);
                let text = files::read_text(&folder.join(&name), limit)?;
                texts.insert(name, text);
            }
        }
    }
    Ok(texts)
}
