//! `--systemd-cgroup`: the container lives in a scope, which a real systemd knows of.

use serde_json::json;

use super::container::Container;
use super::devices::{ACCESS, add_driverless_device, deny_all};
use super::leftovers::cgroup_of;
use super::root_in;
use crate::harness::Caller::LoggedIn;
use crate::harness::Host::{PlainGuest, SystemdGuest};
use crate::harness::{Test, World, eventually, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(scope_holds_limits_through_a_reload).locally(&[]).in_guests(root_in(SystemdGuest)),
        test!(rootless_scope_is_the_user_managers).locally(&[]).in_guests(&[LoggedIn]),
        test!(missing_systemd_is_an_error).locally(&[]).in_guests(root_in(PlainGuest)),
    ]
}

fn in_scope<'w>(world: &'w World, slice: &str) -> (Container<'w>, String) {
    let mut container = Container::new(world);
    container.globals.push("--systemd-cgroup");
    container.set("linux.cgroupsPath", format!("{slice}:test:{}", container.id));
    container.set("linux.resources.pids.limit", 30);
    let unit = format!("test-{}.scope", container.id);
    (container, unit)
}

fn scope_holds_limits_through_a_reload(world: &World) {
    let systemctl =
        |words: &[&str]| world.unconfined().command(&["systemctl"]).command(words).run();
    let (mut container, unit) = in_scope(world, "outer-inner.slice");
    add_driverless_device(&mut container);
    container.set("linux.resources.devices", json!([deny_all()])).launch();
    let cgroup = cgroup_of(container.pid(), "pids");
    assert!(
        cgroup.ends_with(&format!("/outer.slice/outer-inner.slice/{unit}/container")),
        "{cgroup}"
    );
    systemctl(&["is-active", &unit]).exited(0);

    container.verb(&["update", "--memory", "64m"]).succeeds();
    systemctl(&["daemon-reload"]).exited(0);
    assert_eq!(world.read(&format!("{cgroup}/pids.max")), "30\n");
    assert_eq!(world.read(&format!("{cgroup}/memory.max")), "67108864\n");
    assert_eq!(container.exec(&[], ACCESS).succeeds().trim_end_matches('m'), "");

    container.destroy();
    eventually("systemd forgets the scope", || !systemctl(&["is-active", &unit]).status.success());
}

fn rootless_scope_is_the_user_managers(world: &World) {
    let (container, unit) = in_scope(world, "user.slice");
    container.launch();
    let cgroup = cgroup_of(container.pid(), "pids");
    assert!(
        cgroup.ends_with(&format!("/user@1000.service/user.slice/{unit}/container")),
        "{cgroup}"
    );
    assert_eq!(world.read(&format!("{cgroup}/pids.max")), "30\n");
    container.destroy();
}

fn missing_systemd_is_an_error(world: &World) {
    in_scope(world, "system.slice").0.gets_refused(&["systemd"]);
}
