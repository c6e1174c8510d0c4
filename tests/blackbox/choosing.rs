//! Choosing a tier: the trust matrix, `recommend` and `doctor`.

use crate::harness::Caller::User;
use crate::harness::{Run, Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(matrix_picks_the_tier).locally(&[User]),
        test!(tier_may_be_stronger_than_the_matrix_and_never_weaker).locally(&[User]),
        test!(recommend_says_whether_this_host_can_run_it),
        test!(doctor_tries_each_tier_and_layer).needs(&["runsc"]),
        test!(doctor_names_what_is_refused).locally(&[User]),
        test!(doctor_asks_kvm_for_a_machine).locally(&[User]).needs_root(),
    ]
}

fn matrix_picks_the_tier(world: &World) {
    for (trust, low, high) in [
        ("high", "process", "container"),
        ("medium", "container", "gvisor"),
        ("low", "gvisor", "firecracker"),
    ] {
        for (radius, tier) in [("low", low), ("high", high)] {
            let options = ["--trust", trust, "--blast-radius", radius, "--policy", "default"];
            assert_eq!(world.exec(&options).plan()["tier"], tier);
        }
    }
    let policy = world.write("p.toml", "trust = 'medium'\nblast_radius = 'high'");
    assert_eq!(world.exec(&["--policy", &policy]).plan()["tier"], "gvisor");
}

fn tier_may_be_stronger_than_the_matrix_and_never_weaker(world: &World) {
    let with = |tier| world.exec(&["--trust", "medium", "--blast-radius", "low", "--tier", tier]);
    assert_eq!(with("gvisor").plan()["tier"], "gvisor");
    with("process").gets_refused(&["process", "weaker", "--tier container"]);
    let policy = world.write("p.toml", "trust = 'low'\nblast_radius = 'low'");
    world.exec(&["--policy", &policy, "--tier", "container"]).gets_refused(&["weaker", "gvisor"]);
    world.exec(&["--trust", "low"]).gets_refused(&["--blast-radius"]);
    world.exec(&["--trust", "none", "--blast-radius", "low"]).gets_refused(&["--trust", "medium"]);
}

fn without_firecracker(run: Run) -> Run {
    run.env("AGENTBOX_FIRECRACKER", "/absent/firecracker")
}

fn recommend_says_whether_this_host_can_run_it(world: &World) {
    let recommend = |trust| {
        without_firecracker(world.subcommand("recommend")).options(&[
            "--trust",
            trust,
            "--blast-radius",
            "high",
        ])
    };
    let answer = recommend("high").options(&["--json"]).json();
    assert_eq!((&answer["tier"], &answer["available"]), (&"container".into(), &true.into()));
    assert!(answer["reason"].as_str().unwrap().contains("high trust"));
    let printed = recommend("low").succeeds();
    assert!(
        printed.starts_with("firecracker: ")
            && printed.contains("cannot run it: AGENTBOX_FIRECRACKER"),
        "{printed}"
    );
}

fn doctor_tries_each_tier_and_layer(world: &World) {
    let found = without_firecracker(world.subcommand("doctor")).options(&["--json"]).json();
    for tier in ["process", "container", "gvisor"] {
        assert_eq!(found["tiers"][tier]["available"], true, "{found}");
    }
    assert_eq!(found["tiers"]["firecracker"]["available"], false);
    assert!(found["tiers"]["firecracker"]["remedy"].as_str().unwrap().contains("absolute path"));
    for layer in ["namespaces", "seccomp", "overlayfs"] {
        assert_eq!(found["layers"][layer]["available"], true, "{found}");
    }
    let memory = world.exec(&[]).sh("true").report()["enforced"]["memory"].clone();
    assert_eq!(found["layers"]["cgroup-memory"]["available"], memory != "watch");
    assert_eq!(world.list(&world.in_home(".local/state")), ["agentbox"]);
}

fn doctor_names_what_is_refused(world: &World) {
    let doctor = without_firecracker(world.subcommand("doctor"));
    let printed =
        doctor.through_probe(&["without-syscall", &libc::SYS_pivot_root.to_string()]).succeeds();
    let row = |name: &str| printed.lines().find(|line| line.starts_with(name)).unwrap();
    assert!(row("container ").contains(" no ") && row("container ").contains("pivot"), "{printed}");
    assert!(row("process ").contains(" yes "), "{printed}");
}

fn doctor_asks_kvm_for_a_machine(world: &World) {
    let null_as_kvm = "mount -t tmpfs tmpfs /mnt
        for name in null zero full random urandom tty; do cp -a /dev/$name /mnt; done
        cp -a /dev/null /mnt/kvm; mount --move /mnt /dev";
    let doctor = without_firecracker(world.subcommand("doctor")).after_mounting(null_as_kvm);
    let kvm = &doctor.options(&["--json"]).json()["layers"]["kvm"];
    assert_eq!(kvm["available"], false);
    assert!(kvm["reason"].as_str().unwrap().contains("makes no virtual machine"), "{kvm}");
}
