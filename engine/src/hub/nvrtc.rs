//! Gets NVRTC, which no gaming driver has, from the Python packages that NVIDIA publishes.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use strata_kernels::gpu;

use super::checksum::Checksum;
use super::id::base_name;
use super::transfer::Server;
use super::{cache_folder, create_folder, lock, variable};

const INDEX: &str = "https://files.pythonhosted.org/packages";

/// The address of a folder that holds the packages under their file names, or `none`.
const MIRROR: &str = "STRATA_NVRTC_MIRROR";

const TIMEOUT_SECONDS: u64 = 60;

struct Package {
    major: i32,
    /// As [`std::env::consts::OS`] spells it. All are for x86-64.
    system: &'static str,
    /// Under [`INDEX`].
    path: &'static str,
    bytes: u64,
    sha256: &'static str,
}

const PACKAGES: [Package; 4] = [
    Package {
        major: 12,
        system: "linux",
        path: "b8/85/e4af82cc9202023862090bfca4ea827d533329e925c758f0cde964cb54b7/\
               nvidia_cuda_nvrtc_cu12-12.9.86-py3-none-manylinux2010_x86_64.manylinux_2_12_x86_64.whl",
        bytes: 89_568_129,
        sha256: "210cf05005a447e29214e9ce50851e83fc5f4358df8b453155d5e1918094dcb4",
    },
    Package {
        major: 12,
        system: "windows",
        path: "52/de/823919be3b9d0ccbf1f784035423c5f18f4267fb0123558d58b813c6ec86/\
               nvidia_cuda_nvrtc_cu12-12.9.86-py3-none-win_amd64.whl",
        bytes: 76_408_187,
        sha256: "72972ebdcf504d69462d3bcd67e7b81edd25d0fb85a2c46d3ea3517666636349",
    },
    Package {
        major: 13,
        system: "linux",
        path: "c3/68/483a78f5e8f31b08fb1bb671559968c0ca3a065ac7acabfc7cee55214fd6/\
               nvidia_cuda_nvrtc-13.0.88-py3-none-manylinux2010_x86_64.manylinux_2_12_x86_64.whl",
        bytes: 90_215_200,
        sha256: "ad9b6d2ead2435f11cbb6868809d2adeeee302e9bb94bcf0539c7a40d80e8575",
    },
    Package {
        major: 13,
        system: "windows",
        path: "4a/af/345fedb9f4c76c84ab4fa445b36bd4048a4d9db60e6bc76b4f913ff4b852/\
               nvidia_cuda_nvrtc-13.0.88-py3-none-win_amd64.whl",
        bytes: 76_807_835,
        sha256: "6bcd4e7f8e205cbe644f5a98f2f799bef9556fefc89dd786e79a16312ce49872",
    },
];

/// Puts the libraries of this major version where the GPU back end looks for them.
pub fn fetch(major: i32) -> Result<()> {
    let (system, mirror) = (std::env::consts::OS, variable(MIRROR));
    let package = PACKAGES.iter().find(|package| (package.major, package.system) == (major, system));
    let package = package.filter(|_| cfg!(target_arch = "x86_64")).context("there is no package for this system")?;
    if mirror.as_deref() == Some("none") {
        bail!("{MIRROR} is none");
    }
    package.install(mirror.as_deref(), &cache_folder()?, &gpu::nvrtc_folder(major).context("there is no cache folder")?)
}

impl Package {
    /// `folder` appears only once it is whole.
    fn install(&self, mirror: Option<&str>, cache: &Path, folder: &Path) -> Result<()> {
        let name = base_name(self.path);
        let _lock = lock(&cache.join("locks"), name)?;
        if folder.exists() {
            return Ok(());
        }
        tracing::info!(
            "fetching NVIDIA's kernel compiler, NVRTC {}; its licence will be in {}",
            self.major,
            folder.display()
        );
        let server =
            Server::new(mirror.unwrap_or(INDEX), MIRROR, None, TIMEOUT_SECONDS, "there is no such package at HOST")?;
        let url = server.url(if mirror.is_some() { name } else { self.path }.split('/'));
        let archive = create_folder(cache.join("downloads"))?.join(name);
        server.download(&url, name, self.bytes, &archive)?;
        if !Checksum::Sha256(self.sha256).matches(&archive, &archive)? {
            fs::remove_file(&archive)?;
            bail!("{name} does not match its checksum, and was deleted");
        }
        let stage = tempfile::tempdir_in(cache)?;
        let libraries = create_folder(stage.path().join("libraries"))?;
        let unpacked = unpack(&archive, &libraries).and_then(|()| fs::rename(libraries, folder));
        unpacked.and_then(|()| fs::remove_file(&archive)).with_context(|| format!("cannot write {}", folder.display()))
    }
}

/// The libraries and the licence, without their folders. The `alt` build is not needed.
fn unpack(archive: &Path, folder: &Path) -> io::Result<()> {
    let mut archive = zip::ZipArchive::new(File::open(archive)?)?;
    for index in 0..archive.len() {
        let mut packed = archive.by_index(index)?;
        let name = base_name(packed.name()).to_owned();
        let is_library = name.contains("nvrtc") && (name.contains(".so.") || name.ends_with(".dll"));
        if is_library && !name.contains(".alt.") || name.eq_ignore_ascii_case("license.txt") {
            let mut file = File::create(folder.join(name))?;
            io::copy(&mut packed, &mut file).and_then(|_| file.sync_all())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Cursor, Write};
    use std::net::TcpListener;

    use sha2::{Digest, Sha256};

    use super::*;
    use crate::hub::copies::children;

    /// Answers one request with each body.
    fn mirror(bodies: Vec<Vec<u8>>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}/wheels", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for (body, mut stream) in bodies.into_iter().zip(listener.incoming().flatten()) {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                assert!(lines.collect::<Vec<_>>()[0].starts_with("GET /wheels/nvrtc.whl "));
                let head = format!("HTTP/1.1 200 -\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
                stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
            }
        });
        address
    }

    #[test]
    fn a_damaged_package_is_deleted_and_a_sound_one_is_unpacked_once() {
        let mut wheel = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for name in ["lib/libnvrtc.so.13", "lib/libnvrtc.alt.so.13", "include/nvrtc.h", "info/License.txt"] {
            wheel.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
            wheel.write_all(name.as_bytes()).unwrap();
        }
        let sound = wheel.finish().unwrap().into_inner();
        let sha256 = String::from_iter(Sha256::digest(&sound).iter().map(|byte| format!("{byte:02x}"))).leak();
        let package = Package { major: 13, system: "", path: "a/nvrtc.whl", bytes: sound.len() as u64, sha256 };
        let mut damaged = sound.clone();
        damaged[60] ^= 1;
        let (mirror, cache) = (mirror(vec![damaged, sound]), tempfile::tempdir().unwrap());
        let folder = cache.path().join("nvrtc-13");
        let install = || package.install(Some(&mirror), cache.path(), &folder);
        assert!(install().unwrap_err().to_string().contains("does not match its checksum") && !folder.exists());
        install().and_then(|()| install()).unwrap();
        assert_eq!((children(&folder).count(), children(&cache.path().join("downloads")).count()), (2, 0));
        assert_eq!(fs::read(folder.join("libnvrtc.so.13")).unwrap(), b"lib/libnvrtc.so.13");
    }
}
