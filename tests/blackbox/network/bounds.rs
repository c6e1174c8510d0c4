//! Large headers, slow clients and floods cost the gateway a bounded amount.

use std::fs;
use std::process::Stdio;

use super::Internet;
use super::internet::FROM_ONE;
use super::namespace::gateway_of;
use crate::harness::{Run, Test, status_field};

pub fn tests() -> Vec<Test> {
    vec![
        online!(oversized_headers_are_refused),
        online!(oversized_hello_is_refused),
        online!(flood_is_cut_off_and_service_resumes),
        online!(low_limit_on_open_files_lowers_the_cap),
        online!(slow_clients_hold_up_nobody),
    ]
}

fn oversized_headers_are_refused(net: &Internet) {
    let send = |size| {
        let padding = "x".repeat(size);
        let head = format!("Host: one.test\r\nConnection: close\r\nX-Padding: {padding}");
        net.world.write("request", format!("GET / HTTP/1.1\r\n{head}\r\n\r\n"));
        net.allowing(&["one.test"]).talk("one.test:80", &["file:request"])
    };
    let reply = send(70_000);
    assert!(reply.starts_with("HTTP/1.1 431"), "{reply}");
    net.seen().no("request");
    assert!(send(60_000).contains(FROM_ONE));

    net.allowing(&["one.test"])
        .gets(&[("http://one.test/padded?60000", 200), ("http://one.test/padded?70000", 502)]);
}

/// The server echoes, so whatever gets through comes back.
fn oversized_hello_is_refused(net: &Internet) {
    let mut message = vec![1, 2, 0, 0];
    message.resize(4 + 0x2_0000, b'x');
    let record = |part: &[u8]| {
        [&[22, 3, 1], &u16::try_from(part.len()).unwrap().to_be_bytes()[..], part].concat()
    };
    net.world.write("hello", message.chunks(0x4000).flat_map(record).collect::<Vec<_>>());
    let send = |run: Run<'_>| run.talk("one.test:7", &["file:hello", "end"]);
    assert!(!send(net.allowing(&["one.test:7"])).contains("xxxx"));
    assert!(send(net.unconfined()).contains("xxxx"));
}

/// How many of `count` connections are served at once.
fn flood(run: Run<'_>, count: &str) -> usize {
    run.client(&["flood", "192.0.2.10:7", count]).succeeds().trim().parse().unwrap()
}

fn flood_is_cut_off_and_service_resumes(net: &Internet) {
    let served = flood(net.allowing(&["192.0.2.10:7"]), "2200");
    assert!((1000..=2048).contains(&served), "{served}");
}

fn low_limit_on_open_files_lowers_the_cap(net: &Internet) {
    let served =
        flood(net.allowing(&["192.0.2.10:7"]).through(&["prlimit", "--nofile=512"]), "400");
    assert!((50..256).contains(&served), "{served}");
}

fn slow_clients_hold_up_nobody(net: &Internet) {
    let stalling = net.allowing(&["one.test"]).client(&["stall", "one.test", "200"]);
    let mut running = stalling.stdin(Stdio::piped()).spawn();
    running.expect_line(FROM_ONE.trim_end());
    let status = fs::read_to_string(format!("/proc/{}/status", gateway_of(&running))).unwrap();
    let peak: u32 = status_field(&status, "VmHWM").trim_end_matches(" kB").parse().unwrap();
    assert!(peak < 64 << 10, "the gateway took {peak} KiB");
    running.release().exited(0);
    assert_eq!(net.seen().list("request"), ["GET one.test/"]);
}
