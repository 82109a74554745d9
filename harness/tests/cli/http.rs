//! Just enough HTTP for a server that must be able to misbehave.

use std::io::{BufRead, BufReader, Read, Result, Write};
use std::net::TcpStream;

use serde_json::Value;

/// One request. The connection closes after its reply.
pub struct Exchange {
    pub path: String,
    pub key: Option<String>,
    pub body: Value,
    pub stream: TcpStream,
}

impl Exchange {
    pub fn read(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        let mut reader = BufReader::new(stream);
        let lines = (&mut reader).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
        let mut body = vec![0; header("content-length: ").and_then(|length| length.parse().ok()).unwrap_or(0)];
        reader.read_exact(&mut body)?;
        Ok(Self {
            path: head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default().into(),
            key: header("authorization: Bearer ").map(String::from),
            body: serde_json::from_slice(&body).unwrap_or_default(),
            stream: reader.into_inner(),
        })
    }

    pub fn begin(&mut self, status: u16, kind: &str) -> Result<()> {
        self.send(&format!("HTTP/1.1 {status} X\r\ncontent-type: {kind}\r\nconnection: close\r\n\r\n"))
    }

    pub fn json(&mut self, status: u16, body: Value) -> Result<()> {
        self.begin(status, "application/json")?;
        self.send(&body.to_string())
    }

    pub fn event(&mut self, data: Value) -> Result<()> {
        self.send(&format!("data: {data}\n\n"))
    }

    pub fn send(&mut self, text: &str) -> Result<()> {
        self.stream.write_all(text.as_bytes())
    }
}
