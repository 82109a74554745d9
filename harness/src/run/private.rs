//! `.resume/`: real paths, keys and the baseline's odds. Git ignores it, only its owner reads it, and a finished run
//! deletes it.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::files;
use crate::plan::Setup;
use crate::seal::{self, PRIVATE_FOLDER, SETUP_FILE};

const IGNORE_FILE: &str = ".gitignore";

pub struct Private {
    folder: PathBuf,
    path: PathBuf,
    /// Locked while a harness works in the folder.
    lock: Option<File>,
}

impl Private {
    pub fn create(folder: &Path, setup: &Setup) -> Result<Self> {
        let path = folder.join(PRIVATE_FOLDER);
        let write = || -> Result<()> {
            let builder = &mut fs::DirBuilder::new();
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(builder, 0o700);
            builder.create(&path)?;
            fs::write(path.join(IGNORE_FILE), "*\n")?;
            let mut file = File::create_new(path.join(SETUP_FILE))?;
            file.write_all(&serde_json::to_vec(setup)?)?;
            Ok(file.sync_all()?)
        };
        write().with_context(|| path.display().to_string())?;
        Self::open(folder)
    }

    /// Takes whatever is left of it, which may be nothing. Fails if another harness works in the folder.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(PRIVATE_FOLDER);
        let setup = path.join(SETUP_FILE);
        // Opening a pipe would wait for ever.
        let lock = setup.is_file().then(|| File::open(&setup).ok()).flatten();
        // Any other error is a network file system that has no locks.
        let running = matches!(lock.as_ref().map(File::try_lock), Some(Err(fs::TryLockError::WouldBlock)));
        ensure!(!running, "{}: its run is still going", folder.display());
        Ok(Self { folder: folder.into(), path, lock })
    }

    /// Vouches that this user began the experiment with this id.
    pub fn seal(&self, id: &str) -> Result<()> {
        seal::write(&self.folder, id, &self.setup_bytes()?)
    }

    /// What the experiment with this id runs. Refused unless this user sealed it on this machine.
    pub fn setup(&self, id: &str) -> Result<Setup> {
        let bytes = self.setup_bytes()?;
        ensure!(
            seal::holds(&self.folder, id, &bytes),
            "{}: nothing shows that this user began the run on this machine, so its commands were not run. If you did \
             begin it, read them in {PRIVATE_FOLDER}/{SETUP_FILE}, and add --adopt",
            self.folder.display()
        );
        serde_json::from_slice(&bytes).with_context(|| self.path.display().to_string())
    }

    fn setup_bytes(&self) -> Result<Vec<u8>> {
        ensure!(!self.path.is_symlink(), "{}: a link, and links are not followed", self.path.display());
        let missing = || format!("{}: only the machine that began a run can resume it", self.folder.display());
        // Windows lets only the handle that holds a file's lock read it.
        let (mut file, mut bytes) = (self.lock.as_ref().with_context(missing)?, Vec::new());
        file.rewind()?;
        file.take(files::MAX_PAGE_BYTES).read_to_end(&mut bytes).with_context(|| self.path.display().to_string())?;
        Ok(bytes)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The keys go first, so that git never sees them if this is cut short.
    pub fn remove(self) -> Result<()> {
        drop(self.lock);
        let Ok(metadata) = self.path.symlink_metadata() else { return Ok(()) };
        let removed = if metadata.is_dir() {
            let _ = fs::remove_file(self.path.join(SETUP_FILE));
            fs::remove_dir_all(&self.path)
        } else {
            fs::remove_file(&self.path)
        };
        removed.with_context(|| self.path.display().to_string())
    }
}
