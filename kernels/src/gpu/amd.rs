//! What can be told of AMD cards without ROCm, so that a card that cannot be used is named with its remedy.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use super::driver::Driver;
use super::system;
use crate::{Error, Result};

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";

const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";

const CONTAINER_REMEDY: &str = "in a container, pass in /dev/kfd and /dev/dri";

/// Each of these renumbers the runtime's cards.
const FILTERS: [&str; 4] =
    ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];

/// A card in the Linux driver's topology, which no override changes.
#[derive(Debug, PartialEq, Eq)]
struct Node {
    architecture: String,
    render_device: String,
}

/// The runtime's count, or where it has none, the driver's.
pub fn count() -> Result<usize> {
    #[cfg(feature = "hip")]
    if let Ok(count) = super::driver::hip::Hip::count() {
        return Ok(count);
    }
    Ok(cards(properties(Path::new(TOPOLOGY)))?.len())
}

pub fn connect(index: usize) -> Result<Arc<dyn Driver>> {
    let cards = cards(properties(Path::new(TOPOLOGY)))?;
    let renumbered = FILTERS.iter().any(|name| std::env::var_os(name).is_some());
    // Those that `index` may mean.
    let candidates = cards.get(index..=index).filter(|_| !renumbered).unwrap_or(&cards);
    if !candidates.is_empty() {
        let architectures: Vec<&str> = candidates.iter().map(|card| &*card.architecture).collect();
        check_override(&architectures, std::env::var(OVERRIDE).ok().as_deref())?;
        let access = |device: &str| {
            check_access(device, File::options().read(true).write(true).open(device).err().map(|error| error.kind()))
        };
        access("/dev/kfd")?;
        candidates.iter().map(|card| access(&card.render_device)).reduce(Result::or).transpose()?;
    }
    let present = candidates
        .first()
        .map(|card| &*card.architecture)
        .or(system::has_amd_windows_driver().then_some("by its driver"));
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

/// Of each node, in the order in which the runtime counts cards.
fn properties(nodes: &Path) -> Vec<io::Result<String>> {
    let count = fs::read_dir(nodes).map_or(0, Iterator::count);
    (0..count).map(|node| fs::read_to_string(nodes.join(format!("{node}/properties")))).collect()
}

fn cards(nodes: Vec<io::Result<String>>) -> Result<Vec<Node>> {
    let card = |properties: &String| {
        let value = |key| properties.lines().find_map(|line| line.strip_prefix(key)?.parse::<u32>().ok());
        // Processors are nodes too, of version 0.
        let version = value("gfx_target_version ").filter(|&version| version > 0)?;
        Some(Node {
            architecture: format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100),
            render_device: format!("/dev/dri/renderD{}", value("drm_render_minor ")?),
        })
    };
    let cards: Vec<Node> = nodes.iter().flatten().filter_map(card).collect();
    // The driver refuses to describe a card that this process's control group may not use.
    let withheld = |node: &io::Result<_>| node.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    if cards.is_empty() && nodes.iter().any(withheld) {
        return Err(Error::Device(format!("an AMD card is here, but this process may not use it: {CONTAINER_REMEDY}")));
    }
    Ok(cards)
}

/// Code for another stepping of one family runs. Code for another family hangs the card or gives wrong results.
fn check_override(cards: &[&str], version: Option<&str>) -> Result<()> {
    let Some(version) = version else { return Ok(()) };
    // With anything else, even nothing, the runtime finds no card.
    if !version.split('.').map(|number| number.parse::<u8>().is_ok()).eq([true; 3]) {
        return Err(Error::Device(format!(
            "{OVERRIDE}={version} is not three numbers: unset it, since Strata needs none"
        )));
    }
    let family: String = version.split('.').take(2).collect();
    if cards.iter().any(|card| card[3..card.len() - 1] == family) {
        return Ok(());
    }
    Err(Error::Device(format!(
        "{OVERRIDE}={version} names another family than this machine's {}: unset it, since Strata needs none",
        cards.join(" and ")
    )))
}

fn check_access(device: &str, failure: Option<ErrorKind>) -> Result<()> {
    let remedy = match failure {
        Some(ErrorKind::PermissionDenied) => "may not be opened: join the groups render and video, and log in again",
        Some(ErrorKind::NotFound) => &format!("is missing: {CONTAINER_REMEDY}"),
        _ => return Ok(()),
    };
    Err(Error::Device(format!("an AMD card is here, but {device} {remedy}")))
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
            let text = format!("simd_count 80\ngfx_target_version {version}\ndrm_render_minor {}\n", 127 + node);
            fs::write(folder.join("properties"), text).unwrap();
        }
        let expected = [("gfx1031", 128), ("gfx90a", 129)]
            .map(|(name, minor)| Node { architecture: name.into(), render_device: format!("/dev/dri/renderD{minor}") });
        assert_eq!(cards(properties(nodes.path())).unwrap(), expected);
        assert!(cards(properties(&nodes.path().join("absent"))).unwrap().is_empty());
    }

    #[test]
    fn a_card_that_a_container_withholds_is_named_unless_another_is_there() {
        let beside_withheld = |version: u32| {
            let readable = format!("gfx_target_version {version}\ndrm_render_minor 128\n");
            cards(vec![Ok(readable), Err(ErrorKind::PermissionDenied.into())])
        };
        assert!(beside_withheld(0).unwrap_err().to_string().contains("in a container"));
        assert_eq!(beside_withheld(110000).unwrap().len(), 1);
    }

    #[test]
    fn an_override_must_name_a_cards_family() {
        let check = |version| check_override(&["gfx1031"], version).map_err(|error| error.to_string());
        assert_eq!([check(None), check(Some("10.3.0"))], [Ok(()), Ok(())]);
        for malformed in ["", "10.3", "gfx1030"] {
            assert!(check(Some(malformed)).unwrap_err().contains("not three numbers"));
        }
        assert!(check(Some("11.0.0")).unwrap_err().contains("gfx1031: unset it"));
    }

    #[test]
    fn a_closed_device_names_its_remedy() {
        assert!(check_access("/dev/kfd", None).is_ok());
        assert!(
            check_access("/dev/kfd", Some(ErrorKind::PermissionDenied)).unwrap_err().to_string().contains("render")
        );
    }
}
