//! Compiled kernels on disk. A file is named by all that went into it, and ends with the digest of its code.

use std::io::Write;
use std::path::Path;
use std::{fs, io};

use sha2::{Digest, Sha256};

use crate::Result;

const DIGEST_BYTES: usize = 32;

/// A damaged entry is rebuilt, and a folder that cannot be written costs only time.
pub fn get_or_insert(
    folder: &Path,
    name: &str,
    inputs: &[&str],
    build: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let key: String = Sha256::digest(inputs.join("\0"))[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    let path = folder.join(format!("{name}-{key}"));
    if let Ok(stored) = fs::read(&path)
        && let Some((code, digest)) = stored.split_last_chunk::<DIGEST_BYTES>()
        && Sha256::digest(code)[..] == digest[..]
    {
        return Ok(code.to_vec());
    }
    let code = build()?;
    if let Err(error) = store(folder, &path, &code) {
        tracing::warn!("cannot keep a compiled kernel in {}: {error}", folder.display());
    }
    Ok(code)
}

fn store(folder: &Path, path: &Path, code: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(code)?;
    file.write_all(&Sha256::digest(code))?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_reused_until_it_is_damaged_or_an_input_changes() {
        let folder = tempfile::tempdir().unwrap();
        let get = |input, code: u8| {
            get_or_insert(folder.path(), "gemv", &["sm_90", input], || Ok(vec![code; 40])).unwrap()[0]
        };
        assert_eq!([get("a", 1), get("a", 2)], [1, 1]);

        let entry = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        fs::write(&entry, &fs::read(&entry).unwrap()[1..]).unwrap();
        assert_eq!([get("a", 3), get("a", 4), get("b", 5)], [3, 3, 5]);
    }
}
