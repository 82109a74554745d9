//! Starts and stops programs, and watches the machine while they run.

mod build;
mod gpu;
mod group;
mod machine;
mod process;
mod sampler;

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Result, ensure};

pub use build::{describe_build, fetch_model, file_hash, fingerprint, output};
pub use gpu::Cards;
pub use group::{Members, guard};
pub use machine::describe_machine;
pub use process::{Lines, Process};
pub use sampler::Sampler;

/// The first argument with which this program is the engine.
pub const ENGINE_ROLE: &str = "__engine";

/// The first argument with which this program is the [`guard`] of a server.
pub const GUARD_ROLE: &str = "__guard";

/// A port for the next server. Whatever holds a port that the user chose is left alone.
pub fn free_port(chosen: Option<u16>) -> Result<u16> {
    let Some(port) = chosen else { return Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port()) };
    let taken = TcpStream::connect_timeout(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)), Duration::from_secs(1));
    ensure!(
        taken.is_err(),
        "port {port} is in use: stop what holds it, choose another --port, or measure it with --url"
    );
    Ok(port)
}
