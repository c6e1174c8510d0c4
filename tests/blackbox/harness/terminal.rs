//! A terminal that the test sits at: it types, reads the screen and resizes the window.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::host::PATIENCE;
use super::run::{Run, Running};

const FLAGS: OpenptFlags = OpenptFlags::RDWR.union(OpenptFlags::NOCTTY).union(OpenptFlags::CLOEXEC);

pub struct Terminal {
    master: File,
    device: File,
    /// What has been printed since the last expected text.
    unread: String,
}

impl Terminal {
    pub fn open() -> Self {
        let master = openpt(FLAGS).unwrap();
        unlockpt(&master).unwrap();
        let terminal = Self::at(master);
        terminal.resize(24, 80);
        terminal
    }

    /// Sits at a terminal that someone else opened.
    pub fn at(master: OwnedFd) -> Self {
        let device = ioctl_tiocgptpeer(&master, FLAGS).unwrap().into();
        Self { master: master.into(), device, unread: String::new() }
    }

    /// The end that programs hold.
    pub fn device(&self) -> File {
        self.device.try_clone().unwrap()
    }

    /// Starts a session with this as its controlling terminal and all three streams.
    pub fn start(&self, run: Run<'_>) -> Running {
        let run = run.stdin(self.device()).stdout(self.device()).stderr(self.device());
        run.in_new_session().spawn()
    }

    pub fn press(&self, keys: &str) {
        (&self.master).write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(&self.master, size).unwrap();
    }

    /// Every mode, in a form that compares.
    pub fn modes(&self) -> String {
        format!("{:?}", tcgetattr(&self.device).unwrap())
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.device).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    /// Waits for `text`, and returns what came before it. Typed keys come back too, as echo.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let start = Instant::now();
        loop {
            if let Some((before, after)) = self.unread.split_once(text) {
                let before = before.to_owned();
                self.unread = after.to_owned();
                return before;
            }
            let left = Timespec::try_from(PATIENCE.saturating_sub(start.elapsed())).unwrap();
            let wait = || poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&left));
            let ready = rustix::io::retry_on_intr(wait).unwrap();
            assert!(ready > 0, "expected {text:?} on the terminal, after {:?}", self.unread);
            let mut bytes = [0; 4096];
            let count = self.master.read(&mut bytes).unwrap();
            self.unread += &String::from_utf8_lossy(&bytes[..count]).replace('\r', "");
        }
    }
}
