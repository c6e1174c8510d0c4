//! AppArmor profiles and SELinux labels, where the module is on and where it is off.

use std::fs;

use super::container::Container;
use super::root_in;
use crate::harness::Host::SystemdGuest;
use crate::harness::{CANARY, Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(label_for_a_missing_module_is_refused),
        test!(apparmor_profile_denies_a_read).locally(&[]).in_guests(root_in(SystemdGuest)),
    ]
}

fn label_for_a_missing_module_is_refused(world: &World) {
    let apparmor = fs::read_to_string("/sys/module/apparmor/parameters/enabled");
    // The two modules exclude each other, so every host lacks one.
    let (field, label) = match apparmor.is_ok_and(|enabled| enabled.starts_with('Y')) {
        true => ("selinuxLabel", "system_u:system_r:container_t:s0"),
        false => ("apparmorProfile", "some-profile"),
    };
    let mut container = Container::new(world);
    container.set(&format!("process.{field}"), label).script("true").gets_refused(&[field]);
    container.globals.push("--debug");
    container.run().env("AGENTBOX_OCI_IGNORE_MISSING_LSM", "1").run().exited(0).said(&[field]);

    let container = Container::running(world);
    let flag = if field == "selinuxLabel" { "--process-label" } else { "--apparmor" };
    container.exec(&[flag, label], "true").run().exited(255).said(&[field]);
}

fn apparmor_profile_denies_a_read(world: &World) {
    let mut container = Container::new(world);
    let rules = "file, signal, deny /secret r,";
    world.write("profile", format!("profile reader flags=(attach_disconnected) {{ {rules} }}\n"));
    world.unconfined().command(&["apparmor_parser", "-K", "-r", "profile"]).succeeds();
    container.write("secret", CANARY);
    assert_eq!(container.sh("cat /secret").succeeds(), CANARY);

    container.set("process.apparmorProfile", "unloaded").run().run().complained(&["unloaded"]);
    container.set("process.apparmorProfile", "reader").set("process.noNewPrivileges", true);
    container.script("cat /secret 2>&1 || exec sleep 300").launch();
    container.wait_for_output("Permission denied");
    container.exec(&[], "cat /secret").fails_with("Permission denied");
}
