//! Reading and writing inside a folder that someone else may have made: no link is followed, and no file is too big.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// For any one file. `requests.jsonl` has the same limit.
pub const MAX_FILE_BYTES: u64 = crate::record::MAX_REQUESTS_BYTES;
/// For a Markdown page, and for a JSON file that is read whole.
pub const MAX_PAGE_BYTES: u64 = 32 << 20;

pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let name = || path.display().to_string();
    let metadata = path.symlink_metadata().with_context(name)?;
    ensure!(metadata.is_file(), "{}: not a plain file, and links are not followed", name());
    ensure!(metadata.len() <= limit, "{}: larger than the limit of {} MiB", name(), limit >> 20);
    std::fs::read(path).with_context(name)
}

/// Without a byte-order mark, and with Unix line ends.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    Ok(String::from_utf8_lossy(&read_bytes(path, limit)?).trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path, MAX_PAGE_BYTES)?).with_context(|| path.display().to_string())
}

/// True for a link too, wherever it leads.
pub fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The names in a folder, sorted.
pub fn names(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: std::io::Result<std::fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let names: std::io::Result<Vec<String>> = std::fs::read_dir(folder).and_then(|entries| entries.map(name).collect());
    let mut names = names.with_context(|| folder.display().to_string())?;
    names.sort();
    Ok(names)
}

/// Replaces the file in one step, so a full disk loses nothing, and a link in its place is replaced, not followed.
/// The draft has a fixed name, so the next write clears away one that a kill left behind.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let draft = folder.join(format!(".{}.partial", path.file_name().unwrap_or_default().display()));
    // Two runs may end at once, and both write the indexes. Not every system can lock a folder.
    let _turn = File::open(folder).and_then(|folder| folder.lock().map(|()| folder));
    let _ = std::fs::remove_file(&draft);
    let written = File::create_new(&draft).and_then(|mut file| file.write_all(bytes.as_ref()));
    let replaced = written.and_then(|()| std::fs::rename(&draft, path));
    replaced.inspect_err(|_| _ = std::fs::remove_file(&draft)).with_context(|| path.display().to_string())
}
