//! Messages and any number of byte streams over one line, without ever blocking.
//!
//! Each stream has a window, so that a stalled reader holds up no other, and neither side can make
//! the other buffer without bound.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    event::PollFlags,
    io::{Errno, ioctl_fionbio},
    net::{Shutdown, shutdown},
};
use serde::Serialize;

use super::frame::{Frame, MAX_CHUNK, violation};

const WINDOW: usize = 128 << 10;

/// With more than this waiting for the line, nothing more is read for it.
const BACKLOG: usize = 256 << 10;

/// A peer that makes us answer, and does not read the answers, is no longer listened to.
const MAX_BACKLOG: usize = 16 << 20;

/// What an unprivileged process can make a pipe hold.
const LARGEST_PIPE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Token {
    Incoming,
    Outgoing,
    Stream(u32),
}

/// Which way a stream's bytes go, as seen from the descriptor's side of the line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    Sends,
    Receives,
    Both,
}

pub(crate) enum Received {
    Message(Vec<u8>),
    Bulk(Vec<u8>),
    /// The other side has gone.
    Closed,
}

struct Stream {
    /// None once it has been cut short, after which `tail` is all that is left to send.
    fd: Option<OwnedFd>,
    tail: VecDeque<u8>,
    is_sending: bool,
    /// Sent, and not yet passed on by the other side.
    in_flight: usize,
    is_receiving: bool,
    /// Received, and not yet written.
    pending: Vec<u8>,
    /// For a terminal whose keys we obey ourselves, the signals that have been typed.
    signals: Option<Vec<i32>>,
}

impl Stream {
    fn has_delivered(&self) -> bool {
        !self.is_sending && self.in_flight == 0
    }

    fn is_done(&self) -> bool {
        self.has_delivered() && !self.is_receiving && self.pending.is_empty()
    }

    fn pass_on_end(&self) {
        if let (Some(fd), false, true) = (&self.fd, self.is_receiving, self.pending.is_empty()) {
            // What is no socket ends when it is closed.
            let _ = shutdown(fd, Shutdown::Write);
        }
    }
}

pub(crate) struct Mux {
    incoming: Option<OwnedFd>,
    outgoing: OwnedFd,
    max_message: usize,
    inbox: Vec<u8>,
    /// How much of the inbox has been decoded.
    decoded: usize,
    has_closed: bool,
    outbox: VecDeque<u8>,
    streams: BTreeMap<u32, Stream>,
    last_stream: u32,
}

impl Mux {
    /// The two sides number their streams apart, by a `first_stream` of 0 and of 1.
    pub(crate) fn new(
        [incoming, outgoing]: [OwnedFd; 2],
        first_stream: u32,
        max_message: usize,
    ) -> io::Result<Self> {
        ioctl_fionbio(&incoming, true).and(ioctl_fionbio(&outgoing, true))?;
        Ok(Self {
            incoming: Some(incoming),
            outgoing,
            max_message,
            inbox: Vec::new(),
            decoded: 0,
            has_closed: false,
            outbox: VecDeque::new(),
            streams: BTreeMap::new(),
            last_stream: first_stream,
        })
    }

    pub(super) fn new_stream(&mut self) -> u32 {
        self.last_stream = self.last_stream.wrapping_add(2);
        self.last_stream
    }

    pub(crate) fn attach(&mut self, id: u32, fd: OwnedFd, flow: Flow) -> io::Result<()> {
        if self.streams.contains_key(&id) {
            return Err(violation("a stream was opened twice"));
        }
        ioctl_fionbio(&fd, true)?;
        let stream = Stream {
            fd: Some(fd),
            tail: VecDeque::new(),
            is_sending: flow != Flow::Receives,
            in_flight: 0,
            is_receiving: flow != Flow::Sends,
            pending: Vec::new(),
            signals: None,
        };
        self.streams.insert(id, stream);
        Ok(())
    }

    /// From now on, the keys that send signals are kept from this stream's terminal. Returns the
    /// signals for those that have come since the last call.
    pub(super) fn typed_signals(&mut self, id: u32) -> Vec<i32> {
        let stream = self.streams.get_mut(&id);
        stream.and_then(|stream| stream.signals.replace(Vec::new())).unwrap_or_default()
    }

    pub(super) fn stream_count(&self) -> usize {
        self.streams.len()
    }

    /// Whether all that the stream will ever send has been passed on by the other side.
    pub(super) fn has_delivered(&self, id: u32) -> bool {
        self.streams.get(&id).is_none_or(Stream::has_delivered)
    }

    pub(super) fn has_delivered_all(&self) -> bool {
        self.streams.values().all(Stream::has_delivered)
    }

    /// Whether bytes have come for the stream that nobody has taken.
    pub(super) fn is_stalled(&self, id: u32) -> bool {
        self.streams.get(&id).is_some_and(|stream| !stream.pending.is_empty())
    }

    pub(super) fn descriptor(&self, id: u32) -> Option<BorrowedFd<'_>> {
        self.streams.get(&id)?.fd.as_ref().map(AsFd::as_fd)
    }

    /// Ends a stream at its first pause. Returns the descriptor, if more can come of it.
    pub(super) fn cut_short(&mut self, id: u32) -> Option<OwnedFd> {
        let stream = self.streams.get_mut(&id).filter(|stream| stream.is_sending)?;
        let (fd, mut chunk) = (stream.fd.take()?, [0; MAX_CHUNK]);
        (stream.is_receiving, stream.pending) = (false, Vec::new());
        let is_open = loop {
            match rustix::io::read(&fd, &mut chunk) {
                Ok(count @ 1..) if stream.tail.len() < LARGEST_PIPE => {
                    stream.tail.extend(&chunk[..count])
                }
                Ok(1..) | Err(Errno::AGAIN) => break true,
                _ => break false,
            }
        };
        self.advance(id);
        is_open.then_some(fd)
    }

    /// Ends a stream at once, at both sides.
    pub(super) fn reset(&mut self, id: u32) {
        self.streams.remove(&id);
        self.queue(&Frame::Reset(id));
    }

    pub(super) fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.queue(&Frame::Message(&serde_json::to_vec(message)?));
        Ok(())
    }

    pub(super) fn send_bulk(&mut self, bytes: &[u8]) {
        bytes.chunks(MAX_CHUNK).for_each(|chunk| self.queue(&Frame::Bulk(chunk)));
    }

    pub(super) fn has_room(&self) -> bool {
        self.outbox.len() < BACKLOG
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    fn queue(&mut self, frame: &Frame) {
        let was_flushed = self.is_flushed();
        frame.encode(&mut self.outbox);
        if was_flushed {
            self.flush();
        }
    }

    fn flush(&mut self) {
        match rustix::io::write(&self.outgoing, self.outbox.as_slices().0) {
            Ok(count) => drop(self.outbox.drain(..count)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            // The other side has gone, which shows when we next read.
            Err(_) => self.outbox.clear(),
        }
    }

    pub(super) fn interests(&self) -> impl Iterator<Item = (Token, BorrowedFd<'_>, PollFlags)> {
        let incoming = self.incoming.as_ref().filter(|_| self.outbox.len() < MAX_BACKLOG);
        let incoming = incoming.map(|fd| (Token::Incoming, fd.as_fd(), PollFlags::IN));
        let outgoing =
            (!self.is_flushed()).then(|| (Token::Outgoing, self.outgoing.as_fd(), PollFlags::OUT));
        let streams = self.streams.iter().filter_map(|(&id, stream)| {
            let mut flags = PollFlags::empty();
            flags.set(
                PollFlags::IN,
                stream.is_sending && stream.in_flight < WINDOW && self.has_room(),
            );
            flags.set(PollFlags::OUT, !stream.pending.is_empty());
            let fd = stream.fd.as_ref().filter(|_| !flags.is_empty())?;
            Some((Token::Stream(id), fd.as_fd(), flags))
        });
        streams.chain(outgoing).chain(incoming)
    }

    /// Call [`Self::next`] afterwards until it has nothing more.
    pub(crate) fn handle(&mut self, token: Token) {
        match token {
            Token::Outgoing => self.flush(),
            Token::Stream(id) => self.advance(id),
            Token::Incoming => {
                let Some(incoming) = &self.incoming else { return };
                self.inbox.drain(..std::mem::take(&mut self.decoded));
                self.inbox.reserve(2 * MAX_CHUNK);
                match rustix::io::read(incoming, rustix::buffer::spare_capacity(&mut self.inbox)) {
                    Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => {}
                    Ok(0) | Err(_) => (self.incoming, self.has_closed) = (None, true),
                }
            }
        }
    }

    /// One at a time, since a message can open the stream that the next frame is for.
    pub(crate) fn next(&mut self) -> io::Result<Option<Received>> {
        let inbox = std::mem::take(&mut self.inbox);
        let received = self.next_in(&inbox);
        self.inbox = inbox;
        received
    }

    fn next_in(&mut self, inbox: &[u8]) -> io::Result<Option<Received>> {
        while let Some((frame, rest)) = Frame::decode(&inbox[self.decoded..], self.max_message)? {
            self.decoded = inbox.len() - rest.len();
            match frame {
                Frame::Message(bytes) => return Ok(Some(Received::Message(bytes.to_vec()))),
                Frame::Bulk(bytes) => return Ok(Some(Received::Bulk(bytes.to_vec()))),
                Frame::Data(id, _) | Frame::Credit(id, _) | Frame::End(id) | Frame::Reset(id) => {
                    self.take(id, &frame)?;
                    self.advance(id);
                }
            }
        }
        Ok(std::mem::take(&mut self.has_closed).then_some(Received::Closed))
    }

    fn take(&mut self, id: u32, frame: &Frame) -> io::Result<()> {
        // It was on its way when we ended the stream.
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(()) };
        match *frame {
            Frame::Data(..) if !stream.is_receiving => {}
            Frame::Data(_, bytes) if stream.pending.len() + bytes.len() > WINDOW => {
                return Err(violation("a stream overran its window"));
            }
            Frame::Data(_, bytes) => match (&stream.fd, &mut stream.signals) {
                (Some(terminal), Some(signals)) => {
                    let mut typed = bytes.to_vec();
                    signals.extend(super::keys::take_signals(terminal, &mut typed));
                    stream.pending.extend(&typed);
                    if let Ok(taken @ 1..) = u32::try_from(bytes.len() - typed.len()) {
                        self.queue(&Frame::Credit(id, taken));
                    }
                }
                _ => stream.pending.extend(bytes),
            },
            Frame::Credit(_, count) => {
                stream.in_flight = stream.in_flight.saturating_sub(count as usize)
            }
            Frame::Reset(_) => {
                (stream.is_receiving, stream.is_sending, stream.in_flight) = (false, false, 0)
            }
            _ => {
                stream.is_receiving = false;
                stream.pass_on_end();
            }
        }
        Ok(())
    }

    /// Writes what has come for a stream, and sends what it has.
    fn advance(&mut self, id: u32) {
        let Some(mut stream) = self.streams.remove(&id) else { return };
        if let Some(fd) = stream.fd.as_ref().filter(|_| !stream.pending.is_empty()) {
            match rustix::io::write(fd, &stream.pending) {
                Ok(count) => {
                    stream.pending.drain(..count);
                    stream.pass_on_end();
                    self.queue(&Frame::Credit(id, count.try_into().unwrap_or(u32::MAX)));
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                // What it has sent may be an answer that explains why, so that goes on.
                Err(_) if stream.is_sending => {
                    (stream.is_receiving, stream.pending) = (false, Vec::new())
                }
                Err(_) => return self.reset(id),
            }
        }
        let mut chunk = [0; MAX_CHUNK];
        while stream.is_sending
            && stream.in_flight < WINDOW
            && (self.has_room() || stream.fd.is_none())
        {
            let space = &mut chunk[..MAX_CHUNK.min(WINDOW - stream.in_flight)];
            let read = match &stream.fd {
                Some(fd) => rustix::io::read(fd, &mut *space),
                None => Ok(io::Read::read(&mut stream.tail, space).unwrap_or(0)),
            };
            match read {
                Ok(count @ 1..) => {
                    stream.in_flight += count;
                    self.queue(&Frame::Data(id, &chunk[..count]));
                }
                Err(Errno::AGAIN | Errno::INTR) => break,
                // A terminal ends with EIO.
                Ok(0) | Err(_) => {
                    stream.is_sending = false;
                    self.queue(&Frame::End(id));
                }
            }
        }
        if !stream.is_done() {
            self.streams.insert(id, stream);
        } else if stream.fd.is_some() {
            // The other side may not know that we have stopped taking its data.
            self.queue(&Frame::Reset(id));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        os::unix::net::UnixStream,
    };

    use super::*;

    fn pair() -> [Mux; 2] {
        let (one, other) = UnixStream::pair().unwrap();
        [(one, 0), (other, 1)].map(|(line, first)| {
            Mux::new([line.try_clone().unwrap().into(), line.into()], first, 1024).unwrap()
        })
    }

    /// A stream through both, and its two ends.
    fn connect(sides: &mut [Mux; 2]) -> (u32, [UnixStream; 2]) {
        let id = sides[0].new_stream();
        let ends = sides.each_mut().map(|side| {
            let (near, far) = UnixStream::pair().unwrap();
            side.attach(id, far.into(), Flow::Both).unwrap();
            near.set_nonblocking(true).unwrap();
            near
        });
        (id, ends)
    }

    fn pump(sides: &mut [Mux; 2]) {
        for _ in 0..50 {
            for side in &mut *sides {
                let tokens: Vec<_> = side.interests().map(|(token, ..)| token).collect();
                tokens.into_iter().for_each(|token| side.handle(token));
                while side.next().unwrap().is_some() {}
            }
        }
    }

    #[test]
    fn a_stalled_stream_is_bounded_and_holds_up_no_other() {
        let mut sides = pair();
        let (stalled, [mut flood, mut sink]) = connect(&mut sides);
        let mut written = 0;
        for _ in 0..40 {
            written += flood.write(&[7; 64 << 10]).unwrap_or(0);
            pump(&mut sides);
        }
        assert!(written < 40 * (64 << 10) && sides[1].is_stalled(stalled));

        let (_, [mut from, mut to]) = connect(&mut sides);
        from.write_all(b"hello").unwrap();
        drop((from, flood));
        pump(&mut sides);
        let mut text = Vec::new();
        to.read_to_end(&mut text).unwrap();
        assert_eq!(text, b"hello");

        let mut all = Vec::new();
        while sink.read_to_end(&mut all).is_err() {
            pump(&mut sides);
        }
        assert_eq!(all.len(), written);
        drop((to, sink));
        pump(&mut sides);
        assert_eq!(sides.map(|side| side.stream_count()), [0, 0]);
    }

    #[test]
    fn data_beyond_the_window_is_a_violation() {
        let mut sides = pair();
        let (id, _ends) = connect(&mut sides);
        let [sender, receiver] = &mut sides;
        let overruns = (0..100).any(|_| {
            sender.queue(&Frame::Data(id, &[0; MAX_CHUNK]));
            receiver.handle(Token::Incoming);
            receiver.next().is_err()
        });
        assert!(overruns);
    }
}
