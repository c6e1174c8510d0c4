//! Both ends of the network suite's traffic: a server on loopback, and the client that is measured.

use std::io::{self, BufRead as _, BufReader, Read as _, Write as _};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};

static BLOCK: [u8; 128 << 10] = [b'x'; 128 << 10];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Protocol {
    /// Bytes that the gateway can only relay
    Raw,
    /// Plain HTTP/1.1, which the gateway parses
    Http,
}

/// Opens all connections, downloads on each, prints the seconds taken, and reads stdin to its end.
#[derive(clap::Args)]
pub struct Client {
    protocol: Protocol,
    target: String,
    connections: usize,
    bytes: usize,
}

impl Client {
    pub fn run(&self) -> Result<()> {
        let Self { target, bytes, .. } = self;
        let request = match self.protocol {
            Protocol::Raw => format!("\0/{bytes}\r\n\r\n"),
            Protocol::Http => format!("GET /{bytes} HTTP/1.1\r\nHost: {target}\r\n\r\n"),
        };
        let open = |_| -> Result<TcpStream> {
            let mut stream = TcpStream::connect(target)?;
            stream.set_read_timeout(Some(Duration::from_secs(30)))?;
            stream.write_all(request.as_bytes())?;
            Ok(stream)
        };
        let start = Instant::now();
        let streams = (0..self.connections).map(open).collect::<Result<Vec<_>>>()?;
        streams.iter().try_for_each(|stream| download(stream, *bytes))?;
        println!("{}", start.elapsed().as_secs_f64());
        io::stdin().read_to_end(&mut Vec::new())?;
        Ok(())
    }
}

fn download(stream: &TcpStream, mut left: usize) -> Result<()> {
    let mut reader = BufReader::with_capacity(BLOCK.len(), stream);
    let status = read_head(&mut reader)?;
    ensure!(status.starts_with("HTTP/1.1 200"), "the reply is {status:?}");
    while left > 0 {
        let count = reader.fill_buf()?.len();
        ensure!(count > 0, "the reply lacks {left} bytes");
        reader.consume(count);
        left = left.checked_sub(count).context("the reply is too long")?;
    }
    Ok(())
}

/// Reads up to an empty line, and returns the first.
fn read_head(reader: &mut impl io::BufRead) -> Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(reader.read_line(&mut head)? > 0, "the connection ended early");
    }
    Ok(head.lines().next().unwrap_or_default().into())
}

/// Serves until this process ends, and returns the port.
pub fn serve() -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    // The usual queue of 128 would drop some of a thousand connections, for a second each.
    rustix::net::listen(&listener, 4096)?;
    let port = listener.local_addr()?.port();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(|| upload(stream));
        }
    });
    Ok(port)
}

fn upload(mut stream: TcpStream) -> Result<()> {
    let request = read_head(&mut BufReader::new(&stream))?;
    let mut left: usize = request.split(['/', ' ']).find_map(|word| word.parse().ok()).unwrap_or(0);
    stream.write_all(format!("HTTP/1.1 200 OK\r\nContent-Length: {left}\r\n\r\n").as_bytes())?;
    while left > 0 {
        left -= stream.write(&BLOCK[..left.min(BLOCK.len())])?;
    }
    // The client decides when the connection ends, so that all of them are open at once.
    stream.read_to_end(&mut Vec::new())?;
    Ok(())
}
