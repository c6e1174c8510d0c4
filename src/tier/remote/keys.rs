//! The keys that send signals, which not every version of gVisor's terminal knows.

use std::os::fd::AsFd;

use rustix::termios::{LocalModes, SpecialCodeIndex as Key, tcgetattr};

const KEYS: [(Key, i32); 3] =
    [(Key::VINTR, libc::SIGINT), (Key::VQUIT, libc::SIGQUIT), (Key::VSUSP, libc::SIGTSTP)];

/// The value of a key that is switched off.
const DISABLED: u8 = 0;

/// Removes those that `terminal` now obeys from what was typed, and returns a signal for each.
pub(super) fn take_signals(terminal: impl AsFd, typed: &mut Vec<u8>) -> Vec<i32> {
    let modes = tcgetattr(terminal).ok().filter(|it| it.local_modes.contains(LocalModes::ISIG));
    let Some(modes) = modes else { return Vec::new() };
    let mut signals = Vec::new();
    typed.retain(|&byte| {
        let key =
            KEYS.iter().find(|(key, _)| byte != DISABLED && modes.special_codes[*key] == byte);
        signals.extend(key.map(|(_, signal)| signal));
        key.is_none()
    });
    signals
}
