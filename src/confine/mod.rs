//! The kernel's confinement mechanisms, one a file. [`entry`] puts them in order.

pub(crate) mod attributes;
pub(crate) mod bundle_root;
pub(crate) mod cgroup;
pub(crate) mod command;
mod copy_up;
pub(crate) mod entry;
mod ground;
pub(crate) mod hooks;
pub(crate) mod id_maps;
pub(crate) mod identity;
pub(crate) mod landlock;
pub(crate) mod mount;
pub(crate) mod namespaces;
pub(crate) mod net_devices;
pub(crate) mod nodes;
pub(crate) mod privileges;
pub(crate) mod procfs;
pub(crate) mod rdt;
pub(crate) mod rootfs;
pub(crate) mod terminal;
