//! PID 1 while the command runs: reaps orphans, passes on signals, and ends the sandbox.

use std::{convert::Infallible, io, os::fd::AsFd, time::Instant};

use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Errno, retry_on_intr},
    process::{Pid, WaitOptions, WaitStatus, wait},
};

use super::{
    protocol::{FromInit, ToInit},
    tracer::{Stop, Tracer},
};
use crate::{
    confine::privileges,
    error::{Result, Step},
    net, seccomp,
    sys::{self, channel::Channel},
    tier::{End, Order, Recipient},
};

/// To `kill`, every process of the namespace but its PID 1.
const EVERYONE: i32 = -1;
const OURSELVES: i32 = 1;

const BATCH: usize = 256;

pub(super) struct Reaper<'a> {
    channel: &'a Channel,
    children: SignalFd,
    /// Until it has been reaped, after which its PID may be another's.
    command: Option<Pid>,
    tracer: Option<Tracer>,
    /// On which the gateway asks for sockets, to reach published ports.
    socket_requests: Option<&'a Channel>,
    expiry: Option<Instant>,
    /// In the grace period, the others get their time even if the command needs none.
    is_terminating: bool,
}

impl<'a> Reaper<'a> {
    pub(super) fn new(
        channel: &'a Channel,
        command: Pid,
        tracer: Option<Tracer>,
        socket_requests: Option<&'a Channel>,
        expiry: Instant,
    ) -> Result<Self> {
        let children = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_NONBLOCK)
            .step("watch for exits")?;
        match tracer {
            // A tracer needs every capability that its tracee has.
            Some(_) => Tracer::adopt(command).step("trace the command, as --explain must")?,
            None => privileges::drop_remaining()?,
        }
        sys::security::load_filter(
            &seccomp::for_reaper(tracer.is_some(), socket_requests.is_some()).to_bytes(),
        )
        .step("confine the reaper")?;
        Ok(Self {
            channel,
            children,
            command: Some(command),
            tracer,
            socket_requests,
            expiry: Some(expiry),
            is_terminating: false,
        })
    }

    pub(super) fn run(mut self) -> Result<Infallible> {
        while self.turn().step("supervise from inside")? {}
        sys::process::exit(0)
    }

    /// Returns whether the sandbox goes on.
    fn turn(&mut self) -> io::Result<bool> {
        let left = self.expiry.map(|expiry| expiry.saturating_duration_since(Instant::now()));
        let timeout = left.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
        let requests = self.socket_requests.unwrap_or(self.channel);
        let mut fds = [self.channel.as_fd(), self.children.as_fd(), requests.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        let [has_order, has_exit, has_request] = fds.map(|fd| !fd.revents().is_empty());
        self.socket_requests.take_if(|requests| has_request && !net::inside::lend_socket(requests));
        if left.is_some_and(|left| left.is_zero()) {
            self.expiry = None;
            self.obey(Order::Kill)?;
            self.channel.send(&FromInit::Expired)?;
        }
        if has_order {
            match self.channel.receive()? {
                Some(ToInit::Order(order)) => self.obey(order)?,
                Some(ToInit::Mapped) => {}
                None => return Ok(false),
            }
        }
        if has_exit { self.reap() } else { Ok(true) }
    }

    fn obey(&mut self, order: Order) -> io::Result<()> {
        let send = sys::signal::send;
        match (order, self.command.map(Pid::as_raw_pid)) {
            (Order::Kill, _) => send(EVERYONE, libc::SIGKILL),
            (Order::Terminate, _) => {
                self.is_terminating = true;
                send(EVERYONE, libc::SIGTERM).and(send(EVERYONE, libc::SIGCONT))
            }
            (Order::Signal(signal, Recipient::Everyone), _) => send(EVERYONE, signal),
            (Order::Signal(signal, Recipient::Command), Some(pid)) => send(pid, signal),
            (Order::Signal(signal, Recipient::CommandGroup), Some(pid)) => send(-pid, signal),
            (Order::Signal(..), None) => Ok(()),
        }
    }

    /// Returns whether any process is left. Waiting for all of them is what adds up their CPU time.
    fn reap(&mut self) -> io::Result<bool> {
        self.children.read_signal()?;
        let threads_too = WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());
        // A busy command can keep this loop fed, and orders must not wait for it.
        for _ in 0..BATCH {
            match wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | threads_too) {
                Ok(Some((pid, status))) if status.stopped() => self.on_stop(pid, status)?,
                Ok(Some((pid, status))) => self.on_exit(pid, status)?,
                Ok(None) => return Ok(true),
                Err(Errno::CHILD) => return Ok(false),
                Err(errno) => return Err(errno.into()),
            }
        }
        sys::signal::send(OURSELVES, libc::SIGCHLD).map(|()| true)
    }

    fn on_stop(&mut self, pid: Pid, status: WaitStatus) -> io::Result<()> {
        match self
            .tracer
            .as_mut()
            .map_or(Ok(Stop::Suspended), |tracer| tracer.on_stop(pid, status.as_raw()))?
        {
            Stop::Suspended if Some(pid) == self.command => self.channel.send(&FromInit::Stopped),
            Stop::Suspended => Ok(()),
            Stop::Resumed(failures) => failures
                .into_iter()
                .try_for_each(|attempt| self.channel.send(&FromInit::Attempted(attempt))),
        }
    }

    fn on_exit(&mut self, pid: Pid, status: WaitStatus) -> io::Result<()> {
        self.tracer.iter_mut().for_each(|tracer| tracer.forget(pid));
        let end = status
            .exit_status()
            .map(End::Exited)
            .or(status.terminating_signal().map(End::Signaled));
        let Some(end) = end.filter(|_| Some(pid) == self.command) else { return Ok(()) };
        self.command = None;
        if !self.is_terminating {
            self.obey(Order::Kill)?;
        }
        self.channel.send(&FromInit::Ended(end))
    }
}
