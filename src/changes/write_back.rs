//! `--workspace rw` on a tier that cannot write to the host: a change set, applied at the end.

use super::{Applied, Conflicts, Store};
use crate::{host::Host, plan::Plan, report::Report};

/// What cannot be applied stays in the set, which the report then names.
pub(crate) fn write_back(plan: &Plan, report: &mut Report) {
    let recording = plan.recording.as_ref().filter(|it| it.applies && report.changes.is_some());
    let Some(name) = recording.map(|recording| &recording.name) else { return };
    let host = Host::observe();
    let store = Store::of(&host);
    let (reason, paths) = match store
        .open(name)
        .and_then(|set| set.apply(&[], Conflicts::Refuse, &host))
    {
        Ok(Applied { remaining: 0, .. }) => return report.changes = None,
        Ok(Applied { conflicts, .. }) if !conflicts.is_empty() => {
            ("nothing was written to the workspace, because you have changed these too", conflicts)
        }
        Ok(Applied { withheld, .. }) => {
            ("these were not written to the workspace, because the host would obey them", withheld)
        }
        Err(error) => {
            ("the changes were not all written to the workspace", vec![error.to_string()])
        }
    };
    report.warnings.push(format!("{reason}: {}", paths[..paths.len().min(10)].join(", ")));
    if let Ok(left) = store.open(name).and_then(|set| set.summary()) {
        report.changes = Some(left);
    }
}
