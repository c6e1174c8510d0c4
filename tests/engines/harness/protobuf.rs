//! As much of the Protocol Buffers wire format as the CRI's messages need.

const VARINT: u64 = 0;
const LENGTH_DELIMITED: u64 = 2;

/// An encoded message. Fields go by their numbers, and an absent one reads as zero or empty.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn with_number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3 | VARINT).varint(value)
    }

    /// Adds a string or a message.
    pub fn with(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        let mut message = self.varint(field << 3 | LENGTH_DELIMITED).varint(value.len() as u64);
        message.0.extend(value);
        message
    }

    /// Adds a repeated field.
    pub fn with_each(self, field: u64, values: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.with(field, value))
    }

    pub fn number(&self, field: u64) -> u64 {
        self.find(field).0
    }

    pub fn text(&self, field: u64) -> String {
        String::from_utf8_lossy(self.find(field).1).into_owned()
    }

    pub fn message(&self, field: u64) -> Self {
        Self(self.find(field).1.to_vec())
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value > 0x7f {
            self.0.push(value.to_le_bytes()[0] | 0x80);
            value >>= 7;
        }
        self.0.push(value.to_le_bytes()[0]);
        self
    }

    /// The varint after a field's key, and the bytes that it counts if it is a length.
    fn find(&self, field: u64) -> (u64, &[u8]) {
        let mut rest = &self.0[..];
        while !rest.is_empty() {
            let (key, value) = (take_varint(&mut rest), take_varint(&mut rest));
            let length = match key & 7 {
                VARINT => 0,
                LENGTH_DELIMITED => usize::try_from(value).unwrap(),
                other => panic!("field {} has wire type {other}", key >> 3),
            };
            let bytes = rest.split_off(..length).unwrap();
            if key >> 3 == field {
                return (value, bytes);
            }
        }
        (0, &[])
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn take_varint(rest: &mut &[u8]) -> u64 {
    let last = rest.iter().position(|byte| byte & 0x80 == 0).unwrap();
    let bytes = rest.split_off(..=last).unwrap();
    bytes.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f))
}
