//! Capabilities, and the ways of regaining them.

use caps::{CapSet, Capability, CapsHashSet, errors::CapsError};
use rustix::thread::{
    CapabilitiesSecureBits as Bits, CapabilitySet, CapabilitySets, set_capabilities,
    set_capabilities_secure_bits, set_no_new_privs,
};

use crate::{
    error::{Error, Result, Step},
    sys,
};

fn failed(error: CapsError) -> Error {
    Error::setup(format!("cannot drop capabilities: {error}"))
}

/// Leaves exactly `names` in all five sets, where they survive `execve` and nothing can add to them.
pub(crate) fn drop_all_but(names: &[String]) -> Result<()> {
    let keep: CapsHashSet = names
        .iter()
        .map(|name| name.parse::<Capability>())
        .collect::<Result<_, _>>()
        .map_err(failed)?;
    // With `-u 0`, uid 0 must be a number like any other.
    set_capabilities_secure_bits(Bits::NO_ROOT | Bits::NO_ROOT_LOCKED)
        .step("lock the secure bits")?;
    sys::security::narrow_bounding_set(keep.iter().map(Capability::bitmask).sum())
        .step("clear the bounding set")?;
    set_usable(&keep)?;
    // A new user namespace starts with an empty ambient set.
    keep.iter()
        .try_for_each(|&capability| caps::raise(None, CapSet::Ambient, capability))
        .map_err(failed)?;
    set_no_new_privs(true).step("set no_new_privs")
}

/// Gives up what [`drop_all_but`] kept for the command's sake.
pub(crate) fn drop_remaining() -> Result<()> {
    set_usable(&CapsHashSet::new())
}

fn set_usable(keep: &CapsHashSet) -> Result<()> {
    let set = CapabilitySet::from_bits_retain(keep.iter().map(Capability::bitmask).sum());
    set_capabilities(None, CapabilitySets { effective: set, permitted: set, inheritable: set })
        .step("drop capabilities")
}

/// Leaves the caller's session key ring. Returns a warning if it has to stay.
pub(crate) fn leave_keyring(calls_are_refused: bool) -> Result<Option<String>> {
    match sys::security::join_new_keyring() {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(None),
        // A user may have only 200 keys, and a container around us may refuse the call.
        Err(error) if calls_are_refused => Ok(Some(format!(
            "the command keeps the caller's key ring, behind the system call filter: {}",
            crate::error::describe(&error)
        ))),
        other => other.map(|()| None).step("leave the caller's key ring"),
    }
}
