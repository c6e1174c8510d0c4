//! Black-box tests: the `agentbox` binary and the library, on a real kernel.
//!
//! A test observes canaries (files and sockets that it makes outside the sandbox) and error codes.
//! Each refusal is paired with a control that succeeds once permitted, so that the test can fail.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `AGENTBOX_BIN` | The binary under test, instead of the one that Cargo built. |
//! | `AGENTBOX_OCI_BIN` | The OCI runtime under test, instead of the one beside that binary. |
//! | `AGENTBOX_TEST_GUEST` | `systemd`, `plain` or `firecracker`: run the subset for that emulated guest. |
//! | `AGENTBOX_TEST_LANDLOCK_ABI` | The Landlock ABI that results must report. |
//! | `AGENTBOX_TEST_AGENTS` | The directory in which xtask has installed the coding agents. |
//! | `AGENTBOX_TEST_KERNEL` | An unpacked kernel package, for microVMs. |
//! | `AGENTBOX_TEST_QEMU` | The root of the tree that has QEMU, which stands in for Firecracker. |
//! | `AGENTBOX_TEST_FIRECRACKER` | The real Firecracker, to use instead. |
//! | `AGENTBOX_TEST_NEWER_RUNSC` | The runsc of July 2024, for the tests that compare it with the system's. |
//! | `AGENTBOX_RUNSC` | The runsc for all the other tests, instead of the system's. |
//! | `AGENTBOX_TEST_STRESS` | Run the tests of load, kills and faults at their full size. |
//! | `CI` | A test that would be skipped fails instead. |
//!
//! This executable is also the program that tests run inside the sandbox (`blackbox probe`) and
//! the program that embeds the library (`blackbox embed`).

mod agents;
mod bad_input;
mod caches;
mod changes;
mod choosing;
mod conformance;
mod denials;
mod disk;
mod environments;
mod exhaustion;
#[cfg(target_arch = "x86_64")]
mod faults;
mod files;
mod firecracker;
mod gvisor;
mod harness;
mod hints;
mod images;
mod kernel;
mod launch;
mod learning;
mod library;
mod lifetime;
mod limits;
#[cfg(feature = "mcp")]
mod manual;
#[cfg(feature = "mcp")]
mod mcp;
mod mounts;
mod named;
mod network;
mod oci;
mod openat2;
mod options;
mod parity;
mod plans;
mod policies;
mod policy_input;
mod prefork;
mod probe;
mod process;
mod process_tier;
mod profiles;
mod real_work;
mod results;
mod sockets;
mod stdio;
mod stress;
mod syscalls;
mod terminal;
mod toolchains;
mod verify;
mod workflows;
mod workspace;

use std::process::ExitCode;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    match args[..] {
        ["probe", ref rest @ ..] => return probe::main(rest),
        ["embed-without-init", case] => return library::embed(case),
        #[cfg(feature = "mcp")]
        ["library-example"] => {
            return std::process::Termination::report(manual::library_example::main());
        }
        ["embed-stress", runs] => {
            stress::embed(runs.parse().expect("a number of runs"));
            return ExitCode::SUCCESS;
        }
        _ => agentbox::init(),
    }
    if let ["embed", case] = args[..] {
        return library::embed(case);
    }

    let topics = [
        agents::tests(),
        bad_input::tests(),
        caches::tests(),
        changes::tests(),
        choosing::tests(),
        conformance::tests(),
        denials::tests(),
        disk::tests(),
        environments::tests(),
        exhaustion::tests(),
        #[cfg(target_arch = "x86_64")]
        faults::tests(),
        #[cfg(target_arch = "x86_64")]
        faults::supervisor::tests(),
        files::tests(),
        firecracker::tests(),
        gvisor::tests(),
        hints::tests(),
        images::tests(),
        kernel::tests(),
        launch::tests(),
        learning::tests(),
        library::tests(),
        lifetime::tests(),
        limits::tests(),
        #[cfg(feature = "mcp")]
        manual::tests(),
        #[cfg(feature = "mcp")]
        mcp::tests(),
        mounts::tests(),
        named::tests(),
        network::tests(),
        oci::tests(),
        openat2::tests(),
        options::tests(),
        parity::tests(),
        plans::tests(),
        policies::tests(),
        prefork::tests(),
        policy_input::tests(),
        process::tests(),
        process_tier::tests(),
        profiles::tests(),
        real_work::tests(),
        results::tests(),
        sockets::tests(),
        stdio::tests(),
        stress::tests(),
        syscalls::tests(),
        terminal::tests(),
        toolchains::tests(),
        verify::tests(),
        workflows::tests(),
        workspace::tests(),
    ];
    harness::run(topics.into_iter().flatten())
}
