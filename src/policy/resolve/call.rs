//! What a call into a named sandbox may choose, none of which widens the sandbox's policy.

use std::{ffi::OsString, mem::take};

use serde::{Deserialize, Serialize};

use super::env;
use crate::{
    error::{Error, Result},
    host::Host,
    plan::{Invocation, Period, Plan, Size, variable_name},
    policy::{
        Settings,
        table::Stack,
        values::{self, UserPath},
    },
    text,
};

#[derive(Serialize, Deserialize)]
pub(crate) struct CallOptions {
    #[serde(with = "text::os::list")]
    args: Vec<OsString>,
    #[serde(with = "text::os::list")]
    env: Vec<OsString>,
    workdir: Option<UserPath>,
    pub timeout: Option<Period>,
    pub stop_timeout: Option<Period>,
    pub max_output: Option<Size>,
}

impl CallOptions {
    /// `None` if the settings ask for more than a call may.
    pub(crate) fn new(
        mut settings: Settings,
        args: Vec<OsString>,
        host: &Host,
    ) -> Result<Option<Self>> {
        if args.is_empty() {
            return Err(super::process::no_command());
        }
        args.iter().try_for_each(|arg| values::refuse_nul(arg))?;
        let env = env::assignments(env::chosen(&settings, host)?);
        let Settings { process, limits, .. } = &mut settings;
        (process.env, process.env_files) = Default::default();
        let workdir = take(&mut process.workdir);
        let options = Self {
            args,
            env,
            workdir: workdir.map(|dir| UserPath(dir.expand(&host.home, "".as_ref()))),
            timeout: limits.timeout.take(),
            stop_timeout: limits.stop_timeout.take(),
            max_output: limits.max_output.take(),
        };
        Ok(settings.is_unset().then_some(options))
    }

    /// The call's time limit and grace period in a sandbox of that plan.
    pub(crate) fn periods(&self, plan: &Plan) -> Result<(Period, Period)> {
        let within = |option: &str, asked: Option<Period>, limit: Period| match asked {
            Some(asked) if asked > limit => Err(Error::input(format!(
                "{option} {asked} is above the sandbox's own limit of {limit}"
            ))
            .with_remedy(format!("ask for less, or start the sandbox with {option} {asked}"))),
            _ => Ok(asked.unwrap_or(limit)),
        };
        Ok((
            within("--timeout", self.timeout, plan.limits.timeout)?,
            within("--stop-timeout", self.stop_timeout, plan.limits.stop_timeout)?,
        ))
    }

    pub(crate) fn into_invocation(self, plan: &Plan) -> Invocation {
        let Invocation { mut env, cwd, .. } = plan.process.invocation();
        let secrets = &plan.network.secrets;
        for variable in self.env {
            let name = variable_name(&variable);
            // The stand-in stays, as it does when `-e` names a secret at the start.
            if !secrets.iter().any(|secret| secret.variable.as_bytes() == name) {
                env.retain(|old| variable_name(old) != name);
                env.push(variable);
            }
        }
        let cwd = self.workdir.map_or_else(|| cwd.clone(), |dir| cwd.join(dir.0));
        Invocation { args: self.args, env, cwd }
    }
}
