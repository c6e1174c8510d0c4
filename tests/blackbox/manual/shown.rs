//! Compares what a command printed, on both streams, with what its page shows.
//!
//! `…` stands for any text, and `/home/you` for the home directory. JSON may be laid out in any way.

use std::mem::discriminant;

use serde_json::Value;

/// The fields whose values differ between hosts or runs.
const VARYING: [&str; 10] = [
    "wall_ms",
    "cpu_ms",
    "peak_memory_bytes",
    "memory",
    "cpu",
    "pids",
    "landlock_abi",
    "host_sockets",
    "time",
    "id",
];

pub fn agrees(shown: &str, printed: &str) -> bool {
    match (serde_json::from_str(shown), serde_json::from_str(printed)) {
        (Ok(shown), Ok(printed)) => json_agrees(&shown, &printed),
        _ => text_agrees(shown, printed),
    }
}

fn text_agrees(shown: &str, printed: &str) -> bool {
    let Some((head, tail)) = shown.split_once('…') else { return shown == printed };
    printed.strip_prefix(head).is_some_and(|rest| {
        (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|rest| text_agrees(tail, rest))
    })
}

fn json_agrees(shown: &Value, printed: &Value) -> bool {
    let (Value::Object(shown), Value::Object(printed)) = (shown, printed) else {
        return shown == printed;
    };
    shown.keys().eq(printed.keys())
        && shown.iter().all(|(key, value)| match VARYING.contains(&key.as_str()) {
            true => discriminant(value) == discriminant(&printed[key]),
            false => json_agrees(value, &printed[key]),
        })
}
