//! The kernel's confinement mechanisms, one a file. A tier puts them in order.

pub(crate) mod cgroup;
pub(crate) mod command;
pub(crate) mod identity;
pub(crate) mod landlock;
pub(crate) mod mount;
pub(crate) mod namespaces;
pub(crate) mod privileges;
pub(crate) mod procfs;
pub(crate) mod rootfs;
pub(crate) mod terminal;
