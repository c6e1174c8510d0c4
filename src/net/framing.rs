//! Notices a request that has both a length and a transfer encoding.
//!
//! Servers disagree on where such a request ends. hyper drops the length before we see the headers,
//! so they are watched as they go by.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, ReadBuf};

const HEADERS: [&[u8]; 2] = [b"content-length:", b"transfer-encoding:"];

/// Whether the stream has had both headers with no empty line between them. A body can look like
/// that too, so it means something only for a request that is chunked.
#[derive(Clone, Default)]
pub(super) struct Ambiguity(Arc<AtomicBool>);

impl Ambiguity {
    pub(super) fn was_seen(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub(super) fn watch<R>(&self, reader: R) -> Watched<R> {
        Watched { reader, ambiguity: self.clone(), line: Vec::new(), seen: [false; 2] }
    }
}

pub(super) struct Watched<R> {
    reader: R,
    ambiguity: Ambiguity,
    /// The start of the current line.
    line: Vec<u8>,
    seen: [bool; 2],
}

impl<R> Watched<R> {
    fn scan(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let end = memchr::memchr(b'\n', bytes);
            let (piece, rest) = bytes.split_at(end.map_or(bytes.len(), |end| end + 1));
            self.line.extend(
                piece.iter().take(HEADERS[1].len() - self.line.len()).map(u8::to_ascii_lowercase),
            );
            bytes = rest;
            if end.is_some() {
                let goes_on = !self.line.trim_ascii().is_empty();
                self.seen = [0, 1].map(|index| {
                    goes_on && self.seen[index] || self.line.starts_with(HEADERS[index])
                });
                self.ambiguity.0.fetch_or(self.seen == [true; 2], Ordering::Relaxed);
                self.line.clear();
            }
        }
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for Watched<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.reader).poll_read(task, buffer))?;
        self.scan(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_ambiguous(stream: &str) -> bool {
        let ambiguity = Ambiguity::default();
        let mut watched = ambiguity.watch(());
        stream.as_bytes().chunks(3).for_each(|piece| watched.scan(piece));
        ambiguity.was_seen()
    }

    #[test]
    fn both_headers_count_only_in_one_head() {
        assert!(is_ambiguous(
            "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nA: b\r\nCONTENT-LENGTH: 4\r\n\r\n"
        ));
        assert!(!is_ambiguous(
            "PUT / HTTP/1.1\r\nContent-Length: 0\r\n\r\nPUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n"
        ));
    }
}
