//! What can be told of AMD cards without ROCm, so that a card that cannot be used is named with its remedy.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use super::driver::Driver;
use super::system;
use crate::{Error, Result};

const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";

pub fn connect(index: usize) -> Result<Arc<dyn Driver>> {
    let cards = architectures(Path::new("/sys/class/kfd/kfd/topology/nodes"));
    if !cards.is_empty() {
        check_override(&cards, std::env::var(OVERRIDE).ok().as_deref())?;
        check_access(File::options().read(true).write(true).open("/dev/kfd").err().map(|error| error.kind()))?;
    }
    let present = cards.first().map(String::as_str).or(system::has_amd_windows_driver().then_some("by its driver"));
    open(index).map_err(|error| match (error, present) {
        (Error::NoDevice(why), Some(card)) => Error::MissingLibrary(format!("an AMD card is here ({card}), but {why}")),
        (error, _) => error,
    })
}

#[cfg(feature = "hip")]
fn open(index: usize) -> Result<Arc<dyn Driver>> {
    Ok(Arc::new(super::driver::hip::Hip::open(index)?))
}

#[cfg(not(feature = "hip"))]
fn open(_: usize) -> Result<Arc<dyn Driver>> {
    Err(Error::NoDevice("this build has no HIP back end: install ROCm, and build with --features hip".into()))
}

/// Of the cards in the Linux driver's topology, which no override changes.
fn architectures(nodes: &Path) -> Vec<String> {
    let of_node = |node: usize| {
        let properties = fs::read_to_string(nodes.join(format!("{node}/properties"))).ok()?;
        let version: u32 =
            properties.lines().find_map(|line| line.strip_prefix("gfx_target_version "))?.parse().ok()?;
        // Processors are nodes too, of version 0.
        (version > 0).then(|| format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100))
    };
    (0..fs::read_dir(nodes).map_or(0, Iterator::count)).filter_map(of_node).collect()
}

/// Code for another stepping of one family runs. Code for another family hangs the card or gives wrong results.
fn check_override(cards: &[String], version: Option<&str>) -> Result<()> {
    let Some(version) = version.filter(|version| !version.is_empty()) else { return Ok(()) };
    let family: String = version.split('.').take(2).collect();
    if cards.iter().any(|card| card[3..card.len() - 1] == family) {
        return Ok(());
    }
    Err(Error::Device(format!(
        "{OVERRIDE}={version} names another family than this machine's {}: unset it, since Strata needs none",
        cards.join(" and ")
    )))
}

fn check_access(failure: Option<ErrorKind>) -> Result<()> {
    let remedy = match failure {
        Some(ErrorKind::PermissionDenied) => "may not be opened: join the groups render and video, and log in again",
        Some(ErrorKind::NotFound) => "is missing: in a container, pass in /dev/kfd and /dev/dri",
        _ => return Ok(()),
    };
    Err(Error::Device(format!("an AMD card is here, but /dev/kfd {remedy}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_read_from_the_topology_and_processors_passed_over() {
        let nodes = tempfile::tempdir().unwrap();
        for (node, version) in [0, 100301, 90010].iter().enumerate() {
            let folder = nodes.path().join(node.to_string());
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("properties"), format!("simd_count 80\ngfx_target_version {version}\n")).unwrap();
        }
        assert_eq!(architectures(nodes.path()), ["gfx1031", "gfx90a"]);
        assert!(architectures(&nodes.path().join("absent")).is_empty());
    }

    #[test]
    fn an_override_must_name_a_cards_family() {
        let check = |version| check_override(&["gfx1031".into()], version).map_err(|error| error.to_string());
        assert_eq!([check(None), check(Some("")), check(Some("10.3.0"))], [Ok(()), Ok(()), Ok(())]);
        assert!(check(Some("11.0.0")).unwrap_err().contains("gfx1031: unset it"));
    }

    #[test]
    fn a_closed_device_names_its_remedy() {
        assert!(check_access(None).is_ok());
        assert!(check_access(Some(ErrorKind::PermissionDenied)).unwrap_err().to_string().contains("render"));
    }
}
