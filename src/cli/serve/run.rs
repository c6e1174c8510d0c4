//! The request that runs a command, in a sandbox of its own or in a named one.

use agentbox_core::{
    error::{Error, Result},
    plan::Label,
    report::Report,
};
use agentbox_host::stdio::Io;
use agentbox_policy::{CallOptions, Settings};

use super::{Server, child};
use crate::{
    cli::{exec::run_explained, print},
    protocol::Run,
    supervise::{self, named},
    tier::Prefork,
};

impl Server<'_> {
    pub(super) fn run(&mut self, mut run: Run) -> Result<Report> {
        let (terminal, size) = (run.terminal.is_some(), run.terminal);
        let io = Io { capture: run.capture, terminal, size, is_trusted: false };
        match run.sandbox.take() {
            Some(name) => self.call(&name, run, io),
            None => self.launch(run, io),
        }
    }

    fn launch(&mut self, run: Run, io: Io) -> Result<Report> {
        let mut layers = match run.layers {
            Some(layers) => *layers,
            None => self.options.parse(run.options)?.for_one_command()?.into_layers(&self.host)?,
        };
        agentbox_image::attach(&mut layers, &self.host)?;
        // That may have been a long pull.
        if self.client.is_hung_up() {
            return Err(child::cancelled());
        }
        let prefork = Prefork::start(&layers, &self.host);
        let mut plan = agentbox_policy::plan_to_run(layers, run.args, &self.host)?;
        if run.remarks {
            return run_explained(prefork, plan, io, Some(self.client));
        }
        supervise::run(prefork, &mut plan, io, Some(self.client))
    }

    fn call(&mut self, name: &Label, run: Run, io: Io) -> Result<Report> {
        let options = match run.layers {
            Some(layers) => CallOptions::new(layers.settings, run.args, &self.host)?,
            None if run.options.is_empty() => {
                CallOptions::new(Settings::default(), run.args, &self.host)?
            }
            None => self.options.parse(run.options)?.into_call(run.args, &self.host)?,
        };
        let mut options = options.ok_or_else(|| {
            Error::input("a command in a named sandbox cannot have a policy of its own")
                .with_remedy("give the policy to the sandbox when it starts")
        })?;
        options.is_background = run.background;
        let report = named::call(name, options, io, Some(self.client))?;
        if run.remarks {
            print::explain(&report.without_changes());
        }
        Ok(report)
    }
}
