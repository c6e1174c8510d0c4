//! Where a command's standard streams lead.

use std::{
    fs::File,
    io,
    os::fd::{BorrowedFd, OwnedFd},
    sync::Arc,
};

/// What to connect a standard stream to, as with [`std::process::Stdio`].
///
/// ```
/// let log = agentbox::Stdio::from(std::fs::File::create("/dev/null")?);
/// agentbox::Command::new("make").stdout(log).stdin(agentbox::Stdio::null());
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Stdio(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Inherit,
    Null,
    Piped,
    File(Arc<OwnedFd>),
}

impl Stdio {
    /// The embedding program's own stream.
    ///
    /// ```no_run
    /// let report = agentbox::Command::new("wc").stdin(agentbox::Stdio::inherit()).output()?;
    /// # Ok::<(), agentbox::Error>(())
    /// ```
    pub fn inherit() -> Self {
        Self(Kind::Inherit)
    }

    /// Nothing to read, and nothing kept of what is written.
    ///
    /// ```no_run
    /// agentbox::Command::new("ls").stdout(agentbox::Stdio::null()).spawn()?.wait()?;
    /// # Ok::<(), agentbox::Error>(())
    /// ```
    pub fn null() -> Self {
        Self(Kind::Null)
    }

    /// A pipe, whose other end is in the [`Child`](crate::Child).
    ///
    /// ```no_run
    /// let mut child = agentbox::Command::new("ls").stdout(agentbox::Stdio::piped()).spawn()?;
    /// let listing = std::io::read_to_string(child.stdout.take().unwrap())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn piped() -> Self {
        Self(Kind::Piped)
    }

    /// The launcher's descriptor and, for a pipe, ours. `own` is the stream that it would inherit.
    pub(super) fn open(
        &self,
        own: BorrowedFd,
        is_input: bool,
    ) -> io::Result<(OwnedFd, Option<OwnedFd>)> {
        Ok(match &self.0 {
            Kind::Inherit => (own.try_clone_to_owned()?, None),
            Kind::Null => (File::options().read(true).write(true).open("/dev/null")?.into(), None),
            Kind::File(file) => (file.try_clone()?, None),
            Kind::Piped => match io::pipe()? {
                (reader, writer) if is_input => (reader.into(), Some(writer.into())),
                (reader, writer) => (writer.into(), Some(reader.into())),
            },
        })
    }
}

impl From<OwnedFd> for Stdio {
    fn from(fd: OwnedFd) -> Self {
        Self(Kind::File(Arc::new(fd)))
    }
}

impl From<File> for Stdio {
    fn from(file: File) -> Self {
        OwnedFd::from(file).into()
    }
}
