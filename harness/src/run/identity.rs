//! Notes which files each arm runs, and keeps a figure from being recorded under the hash of one that is gone.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Run;
use crate::launch;
use crate::plan::Setup;

pub async fn note(run: &mut Run) -> Result<()> {
    let Setup { plan, launchers, model_files, .. } = &mut run.setup;
    for (arm, launcher) in launchers.iter().enumerate() {
        plan.arms[arm].build = match launchers[..arm].iter().position(|other| other.program == launcher.program) {
            Some(other) => plan.arms[other].build.clone(),
            None => launch::describe_build(launcher, &run.hashes, &run.mark).await?,
        };
    }
    // Arms mostly share their model, which is read once.
    let mut noted = BTreeMap::new();
    for (launcher, arm) in launchers.iter_mut().zip(&plan.arms) {
        let note = |path| noted.entry(path).or_insert_with_key(|path: &PathBuf| launch::note_file(path)).clone();
        model_files.push(launch::model_files(launcher, arm.config.as_ref()).into_iter().filter_map(note).collect());
        let hashed = |name: String| run.hashes.of(&launcher.folder.join(&name)).map(|hash| (name, hash));
        launcher.script_hashes = launcher.scripts().into_iter().filter_map(hashed).collect();
    }
    Ok(())
}

/// Fails if a file of the arm is no longer the one that was noted.
pub fn verify(run: &Run, arm: usize) -> Result<()> {
    let (launcher, build) = (&run.setup.launchers[arm], &run.setup.plan.arms[arm].build);
    let changed = |what: &str| {
        format!("the {what} of arm {} has changed since the run began: restore it, or start anew", run.arm_name(arm))
    };
    let program = launcher.program.as_deref().and_then(|program| run.hashes.of(program));
    ensure!(program == build.as_ref().and_then(|build| build.sha256.clone()), changed("program"));
    for (name, hash) in &launcher.script_hashes {
        ensure!(run.hashes.of(&launcher.folder.join(name)).as_ref() == Some(hash), changed(&format!("file {name}")));
    }
    let model = launcher.model_file.as_deref();
    ensure!(model.is_none_or(|file| launch::fingerprint(file) == launcher.fingerprint), changed("model"));
    verify_model(run, arm)
}

/// Fails if a file of the arm's models has changed. A server reads these as it goes, so a boot's end is checked too.
pub fn verify_model(run: &Run, arm: usize) -> Result<()> {
    for noted in run.setup.model_files.get(arm).into_iter().flatten() {
        ensure!(
            launch::note_file(&noted.path).as_ref() == Some(noted),
            "the model of arm {} has changed since the run began: {} has another size, content or time of writing. \
             Restore all three, or start anew",
            run.arm_name(arm),
            noted.path.display()
        );
    }
    Ok(())
}
