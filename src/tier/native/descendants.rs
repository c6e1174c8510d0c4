//! Finds and signals the processes that descend from this one.

use std::{collections::BTreeMap, io};

use super::{census, memory};
use crate::sys;

/// A process that is forked meanwhile can be missed.
pub(crate) fn signal(signal: i32) -> io::Result<()> {
    let proc = sys::fs::open_exact("/proc".as_ref())?;
    let own = std::process::id();
    let mut children = BTreeMap::<u32, Vec<_>>::new();
    for pid in memory::processes(&proc)? {
        // Any process can exit while it is being read.
        if let Some((parent, _)) = census::relations(&proc, pid) {
            // An orphan is ours too, on a kernel that has given it to PID 1.
            let is_stray = parent == 1 && pid != own && census::session(&proc, pid) == Some(own);
            let parent = if is_stray { own } else { parent };
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut pending = vec![own];
    while let Some(parent) = pending.pop() {
        for pid in children.remove(&parent).unwrap_or_default() {
            // The kernel kills a group at once, however fast its members fork.
            if signal == libc::SIGKILL {
                sys::signal::send(-pid.cast_signed(), signal)?;
            }
            sys::signal::send(pid.cast_signed(), signal)?;
            pending.push(pid);
        }
    }
    Ok(())
}
