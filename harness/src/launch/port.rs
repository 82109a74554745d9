//! A port that stays free until a server has bound it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Below those that a system gives to connections and to listeners on port 0, at any moment.
const UNASSIGNED: Range<u16> = 20_000..32_768;

const TRIES: usize = 100;

pub struct Port {
    pub number: u16,
    /// UDP's port of the same number, which keeps other harnesses off and does not hinder the server.
    _claim: Option<UdpSocket>,
}

impl Port {
    /// Whatever holds a port that the user chose is left alone.
    pub fn claim(chosen: Option<u16>) -> Result<Self> {
        let Some(number) = chosen else {
            let mut numbers = std::iter::repeat_with(|| fastrand::u16(UNASSIGNED)).take(TRIES);
            return numbers.find_map(Self::if_free).context("no free port was found: name one with --port");
        };
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        ensure!(
            TcpStream::connect_timeout(&address, Duration::from_secs(1)).is_err(),
            "port {number} is in use: stop what holds it, choose another --port, or measure it with --url"
        );
        Ok(Self { number, _claim: None })
    }

    fn if_free(number: u16) -> Option<Self> {
        let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        Some(Self { number, _claim: Some(claim) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claimed_port_is_not_given_out_again_before_its_server_listens() {
        let port = Port::claim(None).unwrap();
        assert!(UNASSIGNED.contains(&port.number) && Port::if_free(port.number).is_none());
    }
}
