//! The command's three streams together: pipes of our own, or one terminal.

use std::{
    io,
    os::fd::{BorrowedFd, OwnedFd},
};

use agentbox_core::{
    error::{Error, Result, Step},
    init::Stdio,
    plan::{FileId, Size},
    report::Report,
    sys::interrupt::Interrupter,
};
use rustix::{
    event::PollFlags,
    fs::{FileType, FsWord, OFlags, fcntl_getfl, fcntl_setfl, fstat, fstatfs},
    pipe::{PipeFlags, pipe_with},
    stdio::{stderr, stdin, stdout},
    termios::{Winsize, isatty},
};

use super::{
    Io,
    capture::Capture,
    input::Input,
    output::{Output, Sink},
    terminal::{self, Terminal},
};

#[derive(Clone, Copy)]
pub enum Stream {
    Input,
    Output(usize),
}

pub struct Streams {
    input: Option<Input>,
    /// stdout, then stderr.
    outputs: [Output; 2],
    terminal: Option<Terminal>,
    stdin_is_terminal: bool,
    may_read_stdin: bool,
    /// Whether the command's stderr is apart from its stdout.
    has_own_stderr: bool,
    /// Whether the last key that the command's terminal got was the one that interrupts.
    pub was_interrupted: bool,
    interrupter: Interrupter,
}

impl Streams {
    pub fn open(io: Io, max_output: Size) -> Result<(Self, Stdio)> {
        let stdin_type = FileType::from_raw_mode(fstat(stdin()).step("inspect stdin")?.st_mode);
        if stdin_type == FileType::Directory {
            return Err(
                Error::input("stdin is a directory").with_remedy("share it with --ro instead")
            );
        }
        let limit = max_output.bytes().try_into().unwrap_or(usize::MAX);
        let sink =
            |fd| if io.capture { Sink::Capture(Capture::new(limit)) } else { Sink::Caller(fd) };
        let mut streams = Self {
            input: None,
            outputs: [stdout(), stderr()].map(|fd| Output::new(None, sink(fd))),
            terminal: io.terminal.then(|| Terminal::new(io.size)),
            stdin_is_terminal: isatty(stdin()),
            may_read_stdin: true,
            has_own_stderr: false,
            was_interrupted: false,
            interrupter: Interrupter::install().step("set up a timer")?,
        };
        streams.follow_foreground();
        let stdio = match &streams.terminal {
            Some(terminal) => Stdio::Terminal(terminal.settings()),
            None => {
                Stdio::Pipes(streams.open_pipes(stdin_type, io).step("create the command's pipes")?)
            }
        };
        Ok((streams, stdio))
    }

    /// Returns the command's ends.
    fn open_pipes(&mut self, stdin_type: FileType, io: Io) -> io::Result<[OwnedFd; 3]> {
        let input = if io.is_trusted && is_anonymous_and_blocking(stdin())? {
            stdin().try_clone_to_owned()?
        } else {
            let (input, sink) = pipe_with(PipeFlags::CLOEXEC)?;
            fcntl_setfl(&sink, OFlags::NONBLOCK)?;
            self.input = Some(Input::to_pipe(sink, input.try_clone()?, stdin_type)?);
            input
        };
        let mut connect = |index: usize| -> io::Result<_> {
            let (source, far_end) = pipe_with(PipeFlags::CLOEXEC)?;
            fcntl_setfl(&source, OFlags::NONBLOCK)?;
            self.outputs[index].source = Some(source);
            Ok(far_end)
        };
        let output = if io.is_trusted && is_anonymous_and_blocking(stdout())? {
            stdout().try_clone_to_owned()?
        } else {
            connect(0)?
        };
        let errors =
            if !io.capture && is_one_destination()? { output.try_clone()? } else { connect(1)? };
        self.has_own_stderr = self.outputs[1].source.is_some();
        Ok([input, output, errors])
    }

    pub fn attach_terminal(&mut self, master: OwnedFd) -> io::Result<()> {
        let Some(terminal) = &mut self.terminal else { return Ok(()) };
        fcntl_setfl(&master, OFlags::NONBLOCK)?;
        self.input = Some(Input::to_terminal(master.try_clone()?, terminal.end_of_input_key()));
        self.outputs[0].source = Some(master.try_clone()?);
        terminal.master = Some(master);
        self.follow_foreground();
        Ok(())
    }

    /// A shell moves a running job to the foreground without a signal, so this is called regularly.
    pub fn follow_foreground(&mut self) {
        if self.stdin_is_terminal {
            // With no terminal of its own, the command must not take the keys of a pager after it.
            self.may_read_stdin = terminal::is_in_foreground()
                && (self.terminal.is_some() || terminal::is_reading_lines());
            if let (true, Some(terminal)) = (self.may_read_stdin, &mut self.terminal) {
                terminal.acquire();
            }
        }
    }

    /// Whether stdin is a terminal that is another job's for now.
    pub fn is_in_background(&self) -> bool {
        !self.may_read_stdin
    }

    pub fn release_terminal(&mut self) {
        self.terminal.iter_mut().for_each(Terminal::release);
    }

    /// Gives the terminal its present size, and returns its rows, columns, and both in pixels.
    pub fn resize_terminal(&self) -> Option<[u16; 4]> {
        let terminal = self.terminal.as_ref()?;
        terminal.resize();
        let Winsize { ws_row, ws_col, ws_xpixel, ws_ypixel } = terminal.size();
        Some([ws_row, ws_col, ws_xpixel, ws_ypixel])
    }

    pub fn choose_terminal_size(&mut self, size: [u16; 2]) {
        self.terminal.iter_mut().for_each(|terminal| terminal.chosen_size = Some(size));
    }

    /// Whether the last key was the one that suspends. `None` without a terminal.
    pub fn take_suspend_request(&mut self) -> Option<bool> {
        let key = self.terminal.as_ref()?.suspend_key();
        let last = self.input.as_mut().and_then(|input| input.last_byte.take());
        Some(key.is_some() && key == last)
    }

    pub fn interests(&self) -> impl Iterator<Item = (Stream, BorrowedFd<'_>, PollFlags)> {
        let input = self.input.as_ref().and_then(|input| input.interest(self.may_read_stdin));
        let outputs = self
            .outputs
            .iter()
            .enumerate()
            .map(|(index, output)| (Stream::Output(index), output.interest()));
        outputs
            .chain([(Stream::Input, input)])
            .filter_map(|(stream, interest)| interest.map(|(fd, flags)| (stream, fd, flags)))
    }

    pub fn handle(&mut self, stream: Stream) {
        match stream {
            Stream::Output(index) => self.outputs[index].advance(self.interrupter),
            Stream::Input => {
                self.follow_foreground();
                if let (true, Some(input)) = (self.may_read_stdin, &mut self.input) {
                    input.advance(self.interrupter);
                }
            }
        }
    }

    pub fn has_output(&self) -> bool {
        self.outputs.iter().any(|output| output.interest().is_some())
    }

    pub fn is_stalled(&self) -> bool {
        self.outputs.iter().any(Output::is_stalled)
    }

    pub fn close_input(&mut self) {
        if let Some(input) = self.input.take() {
            let key = self.terminal.as_ref().and_then(Terminal::interrupt_key);
            self.was_interrupted = key.is_some() && key == input.last_byte;
            input.settle(self.interrupter);
        }
    }

    /// For when the command has ended, and what it left in the background keeps its output open.
    pub fn cut_short(&mut self) {
        self.outputs.iter_mut().for_each(Output::cut_short);
    }

    pub fn abandon(&mut self) {
        self.outputs.iter_mut().for_each(Output::abandon);
    }

    /// Why output was lost, if the caller's end failed. The command cannot have noticed that.
    pub fn take_error(&mut self) -> Option<Error> {
        self.outputs.iter_mut().zip(["stdout", "stderr"]).find_map(|(output, name)| {
            Some(
                Error::runtime(format!("cannot pass on the command's {name}"))
                    .caused_by(output.error.take()?),
            )
        })
    }

    /// Returns the ends of the output that have not been closed.
    pub fn fill(self, report: &mut Report) -> Vec<OwnedFd> {
        let errors = &self.outputs[usize::from(self.has_own_stderr)];
        report.is_stderr_mid_line = errors.is_mid_line && matches!(errors.sink, Sink::Caller(_));
        // A command that fails and says nothing of it is giving an answer, as grep does.
        let has_complained = errors.bytes > 0 || report.error.is_some();
        report.hint.take_if(|hint| !hint.observed && !has_complained);
        let mut still_open = Vec::new();
        let fields = [
            (&mut report.stdout, &mut report.stdout_bytes),
            (&mut report.stderr, &mut report.stderr_bytes),
        ];
        for (output, (text, bytes)) in self.outputs.into_iter().zip(fields) {
            *bytes = output.bytes;
            still_open.extend(output.source);
            if let Sink::Capture(capture) = output.sink {
                let (captured, is_truncated) = capture.into_text();
                *text = captured;
                report.truncated |= is_truncated;
            }
        }
        still_open
    }
}

/// Whether it is a pipe or a socket that has no file, and so no owner or mode that matters.
fn is_anonymous_and_blocking(fd: BorrowedFd) -> io::Result<bool> {
    const PIPEFS_MAGIC: FsWord = 0x5049_5045;
    const SOCKFS_MAGIC: FsWord = 0x534f_434b;
    let is_anonymous = matches!(fstatfs(fd)?.f_type, PIPEFS_MAGIC | SOCKFS_MAGIC);
    Ok(is_anonymous && !fcntl_getfl(fd)?.contains(OFlags::NONBLOCK))
}

/// Whether stdout and stderr go to one place, where only one pipe can keep them in order.
fn is_one_destination() -> io::Result<bool> {
    let (output, errors) = (fstat(stdout())?, fstat(stderr())?);
    let discards =
        FileType::from_raw_mode(output.st_mode) == FileType::CharacterDevice && !isatty(stdout());
    Ok(FileId::from(&output) == FileId::from(&errors) && !discards)
}
