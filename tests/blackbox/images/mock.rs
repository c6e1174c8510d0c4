//! A web server on the loopback that a test scripts, for what a real registry cannot be made to do.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::Value;

use super::image::{Files, blob_path};

#[derive(Clone, Debug)]
pub struct Request {
    /// With the query, decoded.
    pub path: String,
    /// By names in lower case.
    pub headers: HashMap<String, String>,
    /// How many requests for this path came before.
    pub repeats: usize,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

pub struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    /// How much of the body is sent before the connection ends.
    sent: usize,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { status, headers: String::new(), sent: body.len(), body }
    }

    /// What a sound registry that holds `layout` answers, for any repository and tag.
    pub fn from(layout: &Files, request: &Request) -> Self {
        let (_, last) = request.path.rsplit_once('/').unwrap();
        if last.is_empty() {
            return Self::new(200, "{}");
        }
        let digest = if last.contains(':') { last.into() } else { layout.top_digest() };
        let Some(blob) = layout.0.get(&blob_path(&digest)) else { return Self::new(404, "") };
        if request.path.contains("/manifests/") {
            let manifest: Value = serde_json::from_slice(blob).unwrap();
            let kind = manifest["mediaType"].as_str().unwrap();
            return Self::new(200, &blob[..]).header("Content-Type", kind);
        }
        let range = request.header("range").strip_prefix("bytes=");
        match range.and_then(|range| range.split_once('-')?.0.parse::<usize>().ok()) {
            Some(start) => {
                let range = format!("bytes {start}-{}/{}", blob.len() - 1, blob.len());
                Self::new(206, &blob[start..]).header("Content-Range", &range)
            }
            None => Self::new(200, &blob[..]),
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    pub fn broken_after(self, sent: usize) -> Self {
        Self { sent, ..self }
    }
}

/// Serves until the suite ends.
#[derive(Clone)]
pub struct Mock {
    pub address: String,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let seen = Arc::<Mutex<Vec<Request>>>::default();
        let log = seen.clone();
        let serve = move |mut stream: TcpStream| {
            let reply = read(&mut stream).map_or(Reply::new(400, ""), |mut request| {
                let mut log = log.lock().unwrap();
                request.repeats = log.iter().filter(|other| other.path == request.path).count();
                log.push(request.clone());
                answer(&request)
            });
            let Reply { status, headers, body, sent } = reply;
            let head = format!(
                "HTTP/1.1 {status} Status\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
                body.len()
            );
            // The client is free to hang up.
            let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
        };
        thread::spawn(move || {
            thread::scope(|scope| {
                for stream in listener.incoming().flatten() {
                    scope.spawn(|| serve(stream));
                }
            });
        });
        Self { address, seen }
    }

    pub fn serving(layout: Files) -> Self {
        Self::start(move |request| Reply::from(&layout, request))
    }

    /// The requests so far that have `part` in their path.
    pub fn requests(&self, part: &str) -> Vec<Request> {
        let seen = self.seen.lock().unwrap();
        seen.iter().filter(|request| request.path.contains(part)).cloned().collect()
    }
}

/// Nothing if the client speaks something else, such as TLS.
fn read(stream: &mut TcpStream) -> Option<Request> {
    let mut received = Vec::new();
    loop {
        let mut buffer = [0; 4096];
        let length = stream.read(&mut buffer).ok().filter(|&length| length > 0)?;
        received.extend_from_slice(&buffer[..length]);
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&received).ok()?.is_complete() {
            let path = percent_encoding::percent_decode_str(request.path?).decode_utf8_lossy();
            let field = |header: &httparse::Header<'_>| {
                (header.name.to_lowercase(), String::from_utf8_lossy(header.value).into_owned())
            };
            let headers = request.headers.iter().map(field).collect();
            return Some(Request { path: path.into(), headers, repeats: 0 });
        }
    }
}
