//! Typed messages, with descriptors, between two of our own processes.

use std::{
    io::{self, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    net::Shutdown,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use rustix::{
    event::PollFlags,
    io::{Errno, retry_on_intr},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};
use serde::{Serialize, de::DeserializeOwned};

use super::poll::is_ready;

/// The most descriptors that one message carries.
pub const MAX_DESCRIPTORS: usize = 64;

const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// One end of a socket pair. A message is its length, then its JSON.
///
/// The end of the stream is also a lifeline: it tells one process that the other is gone.
#[derive(Debug)]
pub struct Channel(UnixStream);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(one, other)| (Self(one), Self(other)))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with(message, &[])
    }

    pub fn send_with(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        send_descriptors(&self.0, &frame(message)?, fds)
    }

    /// A peer that has ended is no error here, since its last words are still to be read.
    pub fn send_unless_gone(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        match self.send_with(message, fds) {
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(()),
            other => other,
        }
    }

    /// Sends a message with one system call, which carries `token` for a filter to see.
    pub fn send_past_filter(
        &self,
        message: &impl Serialize,
        fd: Option<BorrowedFd>,
        token: [u64; 2],
    ) -> io::Result<()> {
        #[repr(C)]
        struct Rights(libc::cmsghdr, libc::c_int);

        let mut frame = frame(message)?;
        let mut data = libc::iovec { iov_base: frame.as_mut_ptr().cast(), iov_len: frame.len() };
        let mut rights = fd.map(|fd| {
            let cmsg_len = size_of::<libc::cmsghdr>() + size_of::<libc::c_int>();
            Rights(
                libc::cmsghdr {
                    cmsg_len,
                    cmsg_level: libc::SOL_SOCKET,
                    cmsg_type: libc::SCM_RIGHTS,
                },
                fd.as_raw_fd(),
            )
        });
        // SAFETY: `msghdr` holds only integers and pointers, which may be null.
        let mut whole: libc::msghdr = unsafe { std::mem::zeroed() };
        (whole.msg_iov, whole.msg_iovlen) = (&raw mut data, 1);
        if let Some(rights) = &mut rights {
            (whole.msg_control, whole.msg_controllen) =
                (std::ptr::from_mut(rights).cast(), size_of::<Rights>());
        }
        // SAFETY: `whole` and all that it points to are live, and of the sizes that it states.
        super::check(unsafe {
            libc::syscall(
                libc::SYS_sendmsg,
                self.0.as_raw_fd(),
                &raw const whole,
                libc::MSG_NOSIGNAL,
                0usize,
                token[0],
                token[1],
            )
        })
        .map(drop)
    }

    /// The next message, by calls that carry `token`. The end of the stream is an error.
    pub fn receive_past_filter<T: DeserializeOwned>(&self, token: [u64; 2]) -> io::Result<T> {
        let mut reader = super::past_filter::Reader(self.0.as_fd(), token);
        let mut header = [0; size_of::<u64>()];
        reader.read_exact(&mut header)?;
        read_body(reader, u64::from_ne_bytes(header))
    }

    /// Ends the stream for every copy of this end, such as one in another thread's forked child.
    pub fn hang_up(&self) {
        // It fails only if the other end has gone first.
        let _ = self.0.shutdown(Shutdown::Both);
    }

    /// Ends the stream in one direction, so that an answer can still come.
    pub fn say_no_more(&self) {
        // It fails only if the other end has gone first.
        let _ = self.0.shutdown(Shutdown::Write);
    }

    /// For a peer that may stall: a message that takes longer than this to pass is an error.
    pub fn bound_waits(&self, patience: Duration) -> io::Result<()> {
        self.0.set_read_timeout(Some(patience)).and(self.0.set_write_timeout(Some(patience)))
    }

    /// The PID and uid of whoever connected. The PID is 0 if our namespace has none for it.
    pub fn peer(&self) -> io::Result<(i32, u32)> {
        const SIZE: libc::socklen_t = 12;
        let (mut peer, mut size) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, SIZE);
        let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
        // SAFETY: `peer` is a live value of three 32-bit integers, which is the size that is passed.
        super::check(unsafe {
            libc::getsockopt(self.0.as_raw_fd(), level, name, (&raw mut peer).cast(), &raw mut size)
        })?;
        Ok((peer.pid, peer.uid))
    }

    /// Whether [`Self::receive`] would return at once.
    pub fn is_readable(&self) -> bool {
        self.is_readable_within(Duration::ZERO)
    }

    pub fn is_readable_within(&self, patience: Duration) -> bool {
        is_ready(&self.0, PollFlags::IN, Some(patience))
    }

    /// Whether the other end has been closed, whatever is still to be read.
    pub fn is_hung_up(&self) -> bool {
        is_ready(&self.0, PollFlags::empty(), Some(Duration::ZERO))
    }

    /// Waits for the next message or the end, and says whether the peer has left some of ours unread.
    pub fn is_reset(&self) -> bool {
        retry_on_intr(|| rustix::net::recv(&self.0, &mut [0], RecvFlags::PEEK))
            == Err(Errno::CONNRESET)
    }

    /// The next message, or `None` once the other end is closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        Ok(self.receive_with()?.map(|(message, _)| message))
    }

    pub fn receive_with<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        let mut header = [0; size_of::<u64>()];
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let received = match retry_on_intr(|| {
            recvmsg(&self.0, &mut [IoSliceMut::new(&mut header)], &mut control, flags)
        }) {
            // A peer that closes with messages unread resets the connection.
            Err(Errno::CONNRESET) => return Ok(None),
            Ok(received) if received.bytes == 0 => return Ok(None),
            other => other?,
        };
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        (&self.0).read_exact(&mut header[received.bytes..])?;
        Ok(Some((read_body(&self.0, u64::from_ne_bytes(header))?, fds)))
    }
}

fn read_body<T: DeserializeOwned>(reader: impl Read, length: u64) -> io::Result<T> {
    let mut body = Vec::with_capacity(length.min(4096).try_into().unwrap_or_default());
    // The start of a number would parse, as another.
    if (reader.take(length).read_to_end(&mut body)? as u64) < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_slice(&body)?)
}

fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; size_of::<u64>()];
    serde_json::to_writer(&mut frame, message)?;
    let (header, body) = frame.split_at_mut(size_of::<u64>());
    header.copy_from_slice(&(body.len() as u64).to_ne_bytes());
    Ok(frame)
}

/// Sends all of `bytes`, and the descriptors with the first of them.
pub fn send_descriptors(
    socket: &UnixStream,
    mut bytes: &[u8],
    fds: &[BorrowedFd],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::TOOMANYREFS.into());
    }
    while !bytes.is_empty() {
        let sent = retry_on_intr(|| {
            sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
        })?;
        control.clear();
        bytes = &bytes[sent..];
    }
    Ok(())
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0.into()
    }
}
