//! The frames on the line between a supervisor and a guest: a kind, a stream, a length, and bytes.

use std::io;

/// The most bytes that a frame of data or bulk carries.
pub(crate) const MAX_CHUNK: usize = 32 << 10;

const HEADER: usize = 9;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    /// JSON.
    Message(&'a [u8]),
    /// Raw bytes that belong to the last message.
    Bulk(&'a [u8]),
    Data(u32, &'a [u8]),
    /// That many bytes of the stream have been passed on, so that as many more may come.
    Credit(u32, u32),
    /// The sender has no more data for the stream.
    End(u32),
    /// The sender can neither take nor send any more.
    Reset(u32),
}

impl<'a> Frame<'a> {
    pub(crate) fn encode(&self, out: &mut impl for<'b> Extend<&'b u8>) {
        let (kind, stream, number, bytes): (u8, _, _, &[u8]) = match *self {
            Self::Message(bytes) => (0, 0, None, bytes),
            Self::Bulk(bytes) => (1, 0, None, bytes),
            Self::Data(stream, bytes) => (2, stream, None, bytes),
            Self::Credit(stream, count) => (3, stream, Some(count), &[]),
            Self::End(stream) => (4, stream, None, &[]),
            Self::Reset(stream) => (5, stream, None, &[]),
        };
        // The other side refuses a frame of the greatest length.
        let number = number.unwrap_or(bytes.len().try_into().unwrap_or(u32::MAX));
        for part in [&[kind][..], &stream.to_le_bytes(), &number.to_le_bytes(), bytes] {
            out.extend(part);
        }
    }

    /// The first frame of `bytes` and what follows it, or `None` if it is not all there yet.
    pub(crate) fn decode(
        bytes: &'a [u8],
        max_message: usize,
    ) -> io::Result<Option<(Self, &'a [u8])>> {
        let Some((&[kind, s0, s1, s2, s3, n0, n1, n2, n3], rest)) =
            bytes.split_first_chunk::<HEADER>()
        else {
            return Ok(None);
        };
        let (stream, number) =
            (u32::from_le_bytes([s0, s1, s2, s3]), u32::from_le_bytes([n0, n1, n2, n3]));
        let body = |limit: usize| match usize::try_from(number) {
            Ok(length) if length <= limit => Ok(rest.split_at_checked(length)),
            _ => Err(violation("a frame is too long")),
        };
        Ok(match kind {
            0 => body(max_message)?.map(|(body, rest)| (Self::Message(body), rest)),
            1 => body(MAX_CHUNK)?.map(|(body, rest)| (Self::Bulk(body), rest)),
            2 => body(MAX_CHUNK)?.map(|(body, rest)| (Self::Data(stream, body), rest)),
            3 => Some((Self::Credit(stream, number), rest)),
            4 => Some((Self::End(stream), rest)),
            5 => Some((Self::Reset(stream), rest)),
            _ => return Err(violation("a frame is of no known kind")),
        })
    }
}

pub(super) fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_decoded_only_once_it_is_whole() {
        for frame in
            [Frame::Message(b"{}"), Frame::Data(7, b"abc"), Frame::Credit(7, 9), Frame::End(1)]
        {
            let mut bytes = Vec::new();
            frame.encode(&mut bytes);
            assert!((0..bytes.len()).all(|cut| Frame::decode(&bytes[..cut], 9).unwrap().is_none()));
            bytes.push(0xff);
            assert_eq!(Frame::decode(&bytes, 9).unwrap(), Some((frame, &[0xff][..])));
        }
    }

    #[test]
    fn an_overlong_frame_is_refused_by_its_header() {
        let mut bytes = Vec::new();
        Frame::Message(&[0; 10]).encode(&mut bytes);
        assert!(Frame::decode(&bytes[..HEADER], 9).is_err());
        assert!(Frame::decode(&[6; HEADER], 9).is_err());
    }
}
