//! The time limit of a sandbox or a call, and the steps by which it is ended.

use std::time::{Duration, Instant};

use super::outcome::{Cause, Ending};
use crate::{plan::Period, tier::Order};

/// How long the reaper gets to kill the rest, before it is given up on.
pub(super) const REAPER_PATIENCE: Duration = Duration::from_millis(200);

/// How long after the supervisor should have ended it a sandbox ends itself.
const EXPIRY_MARGIN: Duration = Duration::from_secs(1);

/// What has to be done now.
#[derive(Clone, Copy)]
pub(super) enum Measure {
    Order(Order),
    Destroy,
}

/// What happens when the alarm goes off.
#[derive(Clone, Copy)]
enum Stage {
    Terminate,
    Kill,
    Destroy,
}

pub(super) struct Course {
    pub began: Instant,
    /// When the grace period is over, at the latest.
    pub last_moment: Instant,
    pub has_started: bool,
    pub ending: Ending,
    /// What it means to run out of time.
    pub overrun: Cause,
    grace: Duration,
    alarm: Option<(Instant, Stage)>,
}

impl Course {
    pub(super) fn begin(limit: Period, grace: Period, overrun: fn(Period) -> Cause) -> Self {
        let began = Instant::now();
        let deadline = began + limit.duration();
        Self {
            began,
            last_moment: deadline + grace.duration(),
            has_started: false,
            ending: Ending::default(),
            overrun: overrun(limit),
            grace: grace.duration(),
            alarm: Some((deadline, Stage::Terminate)),
        }
    }

    pub(super) fn expiry(&self) -> Instant {
        self.last_moment + EXPIRY_MARGIN
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.alarm.map(|(at, _)| at)
    }

    pub(super) fn keep_time(&mut self, now: Instant) -> Option<Measure> {
        match self.alarm.take_if(|(at, _)| *at <= now)?.1 {
            // The command has ended in time, and only the clean-up is left.
            Stage::Terminate if self.ending.end.is_some() => self.kill(None),
            Stage::Terminate => self.terminate(self.overrun.clone()),
            Stage::Kill => self.kill(None),
            Stage::Destroy => Some(Measure::Destroy),
        }
    }

    /// SIGTERM, the grace period, then SIGKILL.
    pub(super) fn terminate(&mut self, cause: Cause) -> Option<Measure> {
        if self.ending.cause.is_some() || self.ending.end.is_some() {
            return None;
        }
        // Nothing has run yet that could use a grace period.
        if !self.has_started {
            return self.kill(Some(cause));
        }
        self.ending.cause = Some(cause);
        self.alarm = Some((Instant::now() + self.grace, Stage::Kill));
        Some(Measure::Order(Order::Terminate))
    }

    pub(super) fn kill(&mut self, cause: Option<Cause>) -> Option<Measure> {
        self.ending.cause = self.ending.cause.take().or(cause);
        if matches!(self.alarm, Some((_, Stage::Destroy))) {
            return None;
        }
        self.alarm = Some((Instant::now() + REAPER_PATIENCE, Stage::Destroy));
        Some(Measure::Order(Order::Kill))
    }

    /// For when it has ended itself, because we slept through the time limit.
    pub(super) fn expire(&mut self) -> Option<Measure> {
        self.kill(Some(self.overrun.clone()))
    }
}
